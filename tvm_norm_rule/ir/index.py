"""Index maps: integer polynomials over axes, sizes, and the quotients and remainders of others.

Every simplification here is exact, and is stated where it is used. Together they cancel a reshape
with its reverse, also for symbolic sizes, which TVM's analyzer does not. Two indices that compare
equal have the same value. The converse does not always hold: `3*a % 2` is not `a % 2`.

In the comments, `[x >= 0]` is 1 where the test holds and 0 elsewhere.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..compat import Expr

# The name of the axis that runs along a row.
COLUMN = "column"
# Stands for any symbolic size where two amounts only need to be ranked. It is prime, so it gives
# a symbolic size no factor in common with a static one.
_NOMINAL_SIZE = 61

# An index for each of some atoms, and a name for each of some atoms.
Substitution = Mapping[Any, "Index"]
Names = Mapping[Any, str]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Atom:
    """A factor of a term, which the algebra does not multiply out."""

    key: str  # atoms with the same key are the same, and terms are sorted by it
    operands: tuple["Index", ...] = ()
    is_non_negative: bool = True
    limit: "Index | None" = None  # it is less than this

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.format({})

    def format(self, names: Names) -> str:
        """Return the atom as arithmetic, with `names` for the atoms in its operands."""
        return self.key

    def with_operands(self, *operands: "Index") -> "Index":
        """Return the same operation on other operands, simplified."""
        raise TypeError(f"{self} has no operands")

    @cached_property
    def index(self) -> "Index":
        """The index that is just this atom."""
        return Index({(self,): 1})

    @cached_property
    def axes(self) -> frozenset["Axis"]:
        """The axes that it varies along."""
        return frozenset().union(*(operand.axes for operand in self.operands))

    @cached_property
    def is_fixed(self) -> bool:
        """Whether it depends on sizes alone, and so is the same throughout a launch."""
        if isinstance(self, (Axis, Lookup, InBounds)):
            return False
        return all(operand.is_fixed for operand in self.operands)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Axis(Atom):
    """A loop variable, which counts from 0 to below its extent."""

    name: str

    def format(self, names: Names) -> str:
        return self.name

    @property
    def extent(self) -> "Index":
        assert self.limit is not None
        return self.limit

    @cached_property
    def axes(self) -> frozenset["Axis"]:
        return frozenset([self])

    @property
    def is_column(self) -> bool:
        return self.name == COLUMN


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Size(Atom):
    """An integer that the host knows when it launches the kernel, such as a symbolic extent."""

    expr: "Expr" = None

    def format(self, names: Names) -> str:
        text = self.key if self.expr is None else str(self.expr)
        return text if text.isidentifier() else f"({text})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lookup(Atom):
    """An integer that comes from device memory, such as a token's number."""

    value: Any  # of the graph, which is built on indices

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(self.value.axes)


class Division(Atom):
    """The quotient or the remainder of a floor division."""

    symbol: str

    @property
    def dividend(self) -> "Index":
        return self.operands[0]

    @property
    def divisor(self) -> "Index":
        return self.operands[1]

    def format(self, names: Names) -> str:
        dividend, divisor = (operand.format_as_factor(names) for operand in self.operands)
        return f"({dividend} {self.symbol} {divisor})"


class Quotient(Division):
    symbol = "//"

    def with_operands(self, *operands: "Index") -> "Index":
        return operands[0] // operands[1]


class Remainder(Division):
    symbol = "%"

    def with_operands(self, *operands: "Index") -> "Index":
        return operands[0] % operands[1]


class Predicate(Atom):
    """`[tested >= 0]`."""

    @property
    def tested(self) -> "Index":
        return self.operands[0]

    @cached_property
    def threshold(self) -> "tuple[Index, int]":
        """The `x` and the whole number `t` for which it is `[x >= t]`."""
        return self.tested.without_constant, -self.tested.constant_term

    @property
    def sides(self) -> "tuple[Index, Index]":
        """The `a` and `b`, both without a minus sign, for which it is `[a <= b]`."""
        terms = self.tested.terms.items()
        smaller = Index({factors: -n for factors, n in terms if n < 0})
        larger = Index({factors: n for factors, n in terms if n > 0})
        return smaller, larger

    def format(self, names: Names) -> str:
        smaller, larger = self.sides
        return f"[{smaller.format(names)} <= {larger.format(names)}]"

    def with_operands(self, *operands: "Index") -> "Index":
        return predicate(operands[0])


class InBounds(Atom):
    """Its first operand, with the promise that it lies in [0, limit) wherever it is used.

    A tensor's index has that promise. Any substitution drops it.
    """

    def format(self, names: Names) -> str:
        return self.operands[0].format_as_factor(names)

    def with_operands(self, *operands: "Index") -> "Index":
        return operands[0]


Factors = tuple[Atom, ...]


class Index:
    """A sum of terms, each a whole coefficient times a product of atoms."""

    def __init__(self, terms: Mapping[Factors, int]) -> None:
        ordered = sorted(terms.items(), key=lambda term: [atom.key for atom in term[0]])
        self.terms = {factors: coefficient for factors, coefficient in ordered if coefficient}

    @staticmethod
    def of(value: "Index | int") -> "Index":
        return value if isinstance(value, Index) else Index({(): value})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (Index, int)) and self.terms == Index.of(other).terms

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def key(self) -> str:
        """A text that two indices share only if they are equal."""
        terms = [
            "*".join([str(coefficient), *(atom.key for atom in factors)])
            for factors, coefficient in self.terms.items()
        ]
        return "+".join(terms) or "0"

    def __repr__(self) -> str:
        return self.format({})

    def format(self, names: Names) -> str:
        """Return the index as arithmetic, with `names` for those atoms that have one."""
        text = ""
        # The largest stride goes first and the constant last, as one writes an offset.
        order = sorted(self.terms.items(), key=lambda term: (not term[0], -abs(term[1])))
        for factors, coefficient in order:
            words = [names.get(atom) or atom.format(names) for atom in factors]
            if abs(coefficient) != 1 or not words:
                words.insert(0, str(abs(coefficient)))
            if text:
                text += " - " if coefficient < 0 else " + "
            elif coefficient < 0:
                text = "-"
            text += "*".join(words)
        return text or "0"

    def format_as_factor(self, names: Names) -> str:
        is_single = self.atom is not None or self.constant is not None
        return self.format(names) if is_single else f"({self.format(names)})"

    def __add__(self, other: "Index | int") -> "Index":
        return total([self, Index.of(other)])

    __radd__ = __add__

    def __neg__(self) -> "Index":
        return self * -1

    def __sub__(self, other: "Index | int") -> "Index":
        return self + -other

    def __mul__(self, other: "Index | int") -> "Index":
        terms: dict[Factors, int] = {}
        for right, right_coefficient in Index.of(other).terms.items():
            for left, left_coefficient in self.terms.items():
                factors = _multiplied(left, right)
                if factors is not None:
                    terms[factors] = terms.get(factors, 0) + left_coefficient * right_coefficient
        return Index(terms)

    def __divmod__(self, other: "Index | int") -> tuple["Index", "Index"]:
        return _divide(self.with_digits_joined(), Index.of(other))

    def __floordiv__(self, other: "Index | int") -> "Index":
        return divmod(self, other)[0]

    def __mod__(self, other: "Index | int") -> "Index":
        return divmod(self, other)[1]

    @property
    def constant(self) -> int | None:
        """Its value, if it is a number."""
        return None if any(self.terms) else self.constant_term

    @property
    def constant_term(self) -> int:
        return self.terms.get((), 0)

    @property
    def without_constant(self) -> "Index":
        return self - self.constant_term

    @property
    def atom(self) -> Atom | None:
        """The atom that it is, if it is no more than that."""
        if len(self.terms) != 1:
            return None
        ((factors, coefficient),) = self.terms.items()
        return factors[0] if len(factors) == 1 and coefficient == 1 else None

    @property
    def axis(self) -> Axis | None:
        """The axis that it is, if it is one."""
        atom = self.atom
        return atom if isinstance(atom, Axis) else None

    @property
    def predicate(self) -> Predicate | None:
        """The predicate that it is. A condition that is None here is the number 0 or 1."""
        atom = self.atom
        return atom if isinstance(atom, Predicate) else None

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        """All atoms in it at any depth, each behind those in its operands."""
        own = [atom for factors in self.terms for atom in factors]
        inner = [a for atom in own for operand in atom.operands for a in operand.atoms]
        return tuple(dict.fromkeys(inner + own))

    @property
    def lookups(self) -> tuple[Any, ...]:
        """The values that it needs from device memory."""
        return tuple(atom.value for atom in self.atoms if isinstance(atom, Lookup))

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """The axes that it varies along."""
        return frozenset().union(*(atom.axes for factors in self.terms for atom in factors))

    @cached_property
    def is_fixed(self) -> bool:
        """Whether it depends on sizes alone."""
        return all(atom.is_fixed for factors in self.terms for atom in factors)

    def where(self, keep: Callable[[Factors], bool]) -> "Index":
        """Return the sum of those terms whose factors pass the test."""
        return Index({factors: n for factors, n in self.terms.items() if keep(factors)})

    @property
    def fixed_part(self) -> "Index":
        return self.where(lambda factors: all(atom.is_fixed for atom in factors))

    def strides(self) -> list[tuple["Index", Factors]]:
        """Return the stride and the varying factors of each term that varies, the largest first.

        A stride is the magnitude of the coefficient, times the term's fixed factors.
        """
        found = []
        for factors, coefficient in self.terms.items():
            fixed = tuple(atom for atom in factors if atom.is_fixed)
            varying = tuple(atom for atom in factors if not atom.is_fixed)
            if varying:
                found.append((Index({fixed: abs(coefficient)}), varying))
        return sorted(found, key=lambda term: -term[0].nominal)

    @property
    def alignment(self) -> int:
        """The largest number that always divides it, or 0 if it is 0."""
        return math.gcd(*self.terms.values())

    @property
    def nominal(self) -> int:
        """A fixed index as a number, for ranking only."""
        sizes = {atom: Index.of(_NOMINAL_SIZE) for atom in self.atoms if isinstance(atom, Size)}
        return self.substituted(sizes).constant or 0

    @cached_property
    def bounds(self) -> "tuple[Index | None, Index | None]":
        """The least and the most that it can be, in terms of sizes. An unknown bound is None.

        Each term is bounded on its own. One that varies lies between 0 and its extreme, which is
        its upper bound if its coefficient is positive, and else its lower bound.
        """
        lower: list[Index | None] = []
        upper: list[Index | None] = []
        for factors, coefficient in self.terms.items():
            term = Index({factors: coefficient})
            if term.is_fixed:
                lower.append(term)
                upper.append(term)
            elif not all(atom.is_non_negative for atom in factors):
                return None, None
            elif coefficient > 0:
                lower.append(ZERO)
                upper.append(_extreme(factors, coefficient))
            else:
                lower.append(_extreme(factors, coefficient))
                upper.append(ZERO)
        return _total_if_known(lower), _total_if_known(upper)

    @cached_property
    def is_non_negative(self) -> bool:
        """Whether it is proven never to be negative."""
        least = self.bounds[0]
        if least is None:
            return False
        return all(
            coefficient > 0 and all(atom.is_non_negative for atom in factors)
            for factors, coefficient in least.terms.items()
        )

    def lies_below(self, limit: "Index") -> bool:
        """Return whether it is proven to lie in [0, limit)."""
        return self.is_non_negative and (limit - 1 - self).is_non_negative

    def substituted(self, values: Substitution) -> "Index":
        """Put in all of `values` at once, drop the promises of `InBounds`, and simplify."""
        if not any(atom in values or isinstance(atom, InBounds) for atom in self.atoms):
            return self.with_digits_joined()
        new: dict[Atom, Index] = {}

        def evaluate(index: Index) -> Index:
            return total(
                product(new[atom] for atom in factors) * coefficient
                for factors, coefficient in index.terms.items()
            )

        for atom in self.atoms:
            if atom in values:
                new[atom] = values[atom]
            elif atom.operands:
                new[atom] = atom.with_operands(*map(evaluate, atom.operands))
            else:
                new[atom] = atom.index
        return evaluate(self).with_digits_joined()

    @cached_property
    def without_promises(self) -> "Index":
        """The same index without `InBounds`."""
        return self.substituted({})

    def with_digits_joined(self) -> "Index":
        """Join each remainder with the digit above it, where both have the same scale.

        Whole number:  (x // d)     * d + x % d = x
        Two digits:    (x // d % e) * d + x % d = x % (d*e)
        """
        for factors, coefficient in self.terms.items():
            for low in factors:
                if not isinstance(low, Remainder):
                    continue
                others = list(factors)
                others.remove(low)
                scale = Index({tuple(others): coefficient})
                for high, joined in self._digits_above(low):
                    upper_term = scale * low.divisor * high
                    if self._has_terms_of(upper_term):
                        rest = self - upper_term - scale * low.index
                        return (rest + scale * joined()).with_digits_joined()
        return self

    def _digits_above(self, low: Remainder) -> Iterator[tuple["Index", Callable[[], "Index"]]]:
        """Yield each digit that could stand above `low`, and a function that joins the two."""
        x = low.dividend
        d = low.divisor
        above = x // d
        yield above, lambda: x
        own = (atom for factors in self.terms for atom in factors)
        for e in dict.fromkeys(atom.divisor for atom in own if isinstance(atom, Remainder)):
            yield above % e, partial(x.__mod__, d * e)

    def _has_terms_of(self, other: "Index") -> bool:
        """Return whether `other` is no number, and all its terms but a constant one are here."""
        if other.constant is not None:
            return False
        return all(self.terms.get(factors) == n for factors, n in other.terms.items() if factors)

    def multiples(self, step: "Index") -> tuple["Index", "Index"]:
        """Return `high` and `low` such that it is `high * step + low`, with all it can in `high`.

        This is long division by the leading term of `step`.
        """
        leading, leading_coefficient = max(step.terms.items(), key=lambda term: len(term[0]))
        high = ZERO
        low = self
        for factors, coefficient in self.terms.items():
            other_factors = _without(factors, leading)
            # Only the constant term may leave a remainder.
            if other_factors is None or (factors and coefficient % leading_coefficient):
                continue
            share = Index({other_factors: coefficient // leading_coefficient})
            if len(step.terms) == 1 or low._has_terms_of(share * step):
                high += share
                low -= share * step
        return high, low

    def divided(self, step: "Index") -> "Index | None":
        """Return the exact quotient, if `step` is seen to divide it."""
        high, low = self.multiples(step)
        return high if low == 0 else None


ZERO = Index({})
ONE = Index({(): 1})


def total(indices: Iterable[Index]) -> Index:
    terms: dict[Factors, int] = {}
    for index in indices:
        for factors, coefficient in index.terms.items():
            terms[factors] = terms.get(factors, 0) + coefficient
    return Index(terms)


def product(indices: Iterable[Index]) -> Index:
    return math.prod(indices, start=ONE)


def axis(name: str, extent: Index | int) -> Index:
    """Return a new axis as an index. An axis of one step is just 0."""
    if extent == 1:
        return ZERO
    limit = Index.of(extent)
    return Axis(key=f"{name}<{limit.key}>", name=name, limit=limit).index


def flattened(point: Sequence[Index], shape: Sequence[Index]) -> Index:
    """Return the offset of `point` in a dense row-major tensor."""
    offset = ZERO
    for index, size in zip(point, shape, strict=True):
        offset = offset * size + index
    return offset.without_promises


def digits(offset: Index, shape: Sequence[Index]) -> list[Index]:
    """Return the point that `flattened` turns into `offset`."""
    point = [offset // product(shape[at + 1 :]) for at in range(len(shape))]
    return point[:1] + [index % size for index, size in zip(point[1:], shape[1:])]


def in_bounds(index: Index, size: Index) -> Index:
    """Return `index`, with the promise that it lies in [0, size) wherever it is used."""
    if size == 1:
        return ZERO
    if index.lies_below(size):
        return index
    return InBounds(key=_key("within", index, size), operands=(index, size), limit=size).index


def predicate(tested: Index) -> Index:
    """Return `[tested >= 0]`: the number 0, the number 1 or one Predicate."""
    # Its sign may follow from the promises of InBounds, or show only once those are out of the way.
    for form in (tested, tested.without_promises):
        if form.is_non_negative:
            return ONE
        if (-form - 1).is_non_negative:
            return ZERO
    tested = tested.without_promises

    # Low digits do not matter:  [high*step + low >= 0] = [high >= 0],  if 0 <= low < step
    for step, _ in tested.strides():
        if step != 1 and step.is_non_negative:
            high, low = tested.multiples(step)
            is_step_positive = step.constant or low.axes  # an axis below it has at least one value
            if is_step_positive and low.lies_below(step):
                return predicate(high)

    # A quotient is multiplied out:  [x // d + c >= 0] = [x + c*d >= 0]
    #                                [c - x // d >= 0] = [(c + 1)*d - 1 - x >= 0]
    c = tested.fixed_part
    rising = (tested - c).atom
    falling = (c - tested).atom
    if isinstance(rising, Quotient) and _is_usual_divisor(rising.divisor):
        return predicate(rising.dividend + c * rising.divisor)
    if isinstance(falling, Quotient) and _is_usual_divisor(falling.divisor):
        return predicate((c + 1) * falling.divisor - 1 - falling.dividend)

    return Predicate(key=_key("flag", tested), operands=(tested,), limit=Index.of(2)).index


def negated(condition: Predicate) -> Index:
    """Return `[x < 0]` for `[x >= 0]`."""
    return predicate(-condition.tested - 1)


def maximum(a: Index, b: Index) -> Index:
    if (b - a).is_non_negative:
        return b
    return b + (a - b) * predicate(a - b)


def _extreme(factors: Factors, coefficient: int) -> Index | None:
    """Return a term's value with each factor at its largest, or None if one has no limit."""
    largest = []
    for atom in factors:
        if atom.is_fixed:
            largest.append(atom.index)
        elif atom.limit is None:
            return None
        else:
            largest.append(atom.limit - 1)
    return product(largest) * coefficient


def _total_if_known(indices: list[Index | None]) -> Index | None:
    known = [index for index in indices if index is not None]
    return total(known) if len(known) == len(indices) else None


def _multiplied(left: Factors, right: Factors) -> Factors | None:
    """Return the factors of a product of two terms, or None if it is always 0.

    Two predicates on one `x` become one, or a chain of choices would double its terms at each link.

        The stricter test:  [x >= s] * [x >= t] = [x >= max(s, t)]
        An empty range:     [x >= s] * [x <= t] = 0,  if s > t
    """
    factors = list(left)
    for atom in right:
        if isinstance(atom, Predicate):
            for other in [other for other in factors if isinstance(other, Predicate)]:
                x, s = atom.threshold
                y, t = other.threshold
                if x == y:
                    factors.remove(other)
                    atom = atom if s > t else other
                elif s > -t and x == -y:
                    return None
        factors.append(atom)
    return tuple(sorted(factors, key=lambda atom: atom.key))


def _is_usual_divisor(index: Index) -> bool:
    """Return whether the identities of division hold for it: it is a size or a positive number."""
    return index.is_fixed and index.is_non_negative and index != 0


def _divide(a: Index, d: Index) -> tuple[Index, Index]:
    """Return `a // d` and `a % d`, with as little as can be left under the division."""
    if not _is_usual_divisor(d):
        return _quotient(a, d, is_non_negative=False), _remainder(a, d, is_non_negative=False)

    # Whole multiples come out:  (whole*d + rest) // d = whole + rest // d
    whole, rest = a.multiples(d)
    if rest == 0 or rest.lies_below(d):
        return whole, rest
    if a.is_non_negative and not rest.is_non_negative:
        whole, rest = ZERO, a  # knowing the dividend's sign is worth more

    # A common factor cancels:  (high*step + low) // (e*step) = high // e,  if 0 <= low < step
    for step in _common_factors(rest, d):
        high, low = rest.multiples(step)
        if low == 0 or low.lies_below(step):
            e = d.divided(step)
            if e is not None:
                quotient, remainder = _divide(high, e)
                return whole + quotient, remainder * step + low

    remainder = _remainder(rest, d, limit=d)
    inner = rest.atom
    # Two quotients are one:  (x // e) // d = x // (e*d)
    if isinstance(inner, Quotient) and _is_usual_divisor(inner.divisor):
        return whole + inner.dividend // (inner.divisor * d), remainder
    # A remainder splits into digits:  x % (e*d) = (x // d % e) * d + x % d
    if isinstance(inner, Remainder) and _is_usual_divisor(inner.divisor):
        e = inner.divisor.divided(d)
        if e is not None:
            return whole + inner.dividend // d % e, inner.dividend % d

    limit = _limit_of_quotient(rest, d)
    return whole + _quotient(rest, d, is_non_negative=rest.is_non_negative, limit=limit), remainder


def _limit_of_quotient(a: Index, d: Index) -> Index | None:
    """Return what `a // d` is less than. A fixed quotient is its own bound, and needs none."""
    most = a.bounds[1]
    if most is None or a.is_fixed:
        return None
    exact = (most + 1).divided(d)
    return (most + d) // d if exact is None else exact


def _common_factors(index: Index, d: Index) -> list[Index]:
    """Return what each stride of `index` has in common with the divisor, the largest first."""
    first_term = next(iter(d.terms))
    in_every_term = [atom for atom in first_term if all(atom in factors for factors in d.terms)]
    steps = []
    for stride, _ in index.strides():
        ((factors, coefficient),) = stride.terms.items()
        common = tuple(dict.fromkeys(atom for atom in factors if atom in in_every_term))
        steps.append(Index({common: math.gcd(coefficient, d.alignment)}))
    return [step for step in dict.fromkeys(steps) if step != 1 and step != d]


def _without(factors: Factors, divisors: Factors) -> Factors | None:
    """Return the factors that are left once `divisors` cancel, or None if one is missing."""
    rest = list(factors)
    for atom in divisors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _quotient(a: Index, d: Index, **known: Any) -> Index:
    return Quotient(key=_key("//", a, d), operands=(a, d), **known).index


def _remainder(a: Index, d: Index, **known: Any) -> Index:
    return Remainder(key=_key("%", a, d), operands=(a, d), **known).index


def _key(prefix: str, *operands: Index) -> str:
    return f"{prefix}({','.join(operand.key for operand in operands)})"
