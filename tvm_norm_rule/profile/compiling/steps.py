"""Makes a model's profile: each distinct kernel of each step, as shipped and as stock builds it."""

import logging
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import tvm_ffi
from tvm import tirx
from tvm.s_tir import dlight as dl

from ... import compat
from ...analysis.match import match
from ...ir.norm import NORM_ATTRIBUTE
from ...rule import explain
from ...stored import ProfileError
from ..interrupt import stop_if_interrupted
from ..models.model import Entry, Model
from ..records import (
    NOT_COUNTED,
    RULE,
    STOCK,
    Argument,
    Kernel,
    LaunchGrid,
    ModelStep,
    Profile,
    Variant,
    first_line,
)
from .builder import Builder
from .calls import walk
from .candidates import Tunable, add_candidates, add_dependent_launch, sequence_of
from .places import names_a_norm, names_of, untied, with_operator
from .replaced import Keyed, successors
from .traffic import Traffic, traffic
from .views import with_reshapes_as_views
from .walks import KernelCall, Walk
from .work import Launch, operations

logger = logging.getLogger("tvm_norm_rule.profile")


@dataclass
class _Distinct:
    call: KernelCall
    counts: Counter[str] = field(default_factory=Counter)  # for RULE and for STOCK
    places: dict[str, None] = field(default_factory=dict)
    modules: dict[str, None] = field(default_factory=dict)

    @cached_property
    def is_norm(self) -> bool:
        func = self.call.func
        is_open = func is not None and not compat.is_scheduled(func)
        return bool(self.counts[RULE] and is_open and match(func))

    @cached_property
    def traffic(self) -> Traffic:
        return traffic(self.call.func, self.call.arguments, self.call.repeated)

    @cached_property
    def operations(self) -> dict[str, int]:
        return operations(self.call.func, self.call.arguments)

    @property
    def named_by(self) -> list[str]:
        """The places of its weights that it is named after."""
        if self.call.func is None:
            return list(self.places)
        use = (self.traffic.has_look_up, bool(self.operations) and not self.is_norm)
        places = list(dict.fromkeys(untied(place, *use) for place in self.places))
        # What else a norm's kernel reads is listed with the kernels that it replaces.
        of_norms = [place for place in places if self.is_norm and names_a_norm(place)]
        return of_norms or places


def model_profile(
    builder: Builder, model: Model, title: str, will_run: bool, tunes: bool = False
) -> Profile:
    """Build the model's kernels.

    Unless they `will_run`, build only the norms and what those replace. The others are scheduled.
    If it `tunes`, also build each norm's candidates, and each step with dependent launch.
    """
    with_views = partial(with_reshapes_as_views, target=builder.target)
    shipped = with_views(model.shipped)
    stock = shipped if model.stock.same_as(model.shipped) else with_views(model.stock)
    walks = [
        {
            build: walk(mod, entry.function, entry.sizes, entry.shape)
            for build, mod in ((RULE, shipped), (STOCK, stock))
        }
        for entry in model.entries
    ]
    every = [each for both in walks for each in both.values()]
    _check_sizes(every, model.asked_sizes)
    kernels = []
    replaced = []
    phases = []
    norms: list[Tunable] = []
    for entry, both in zip(model.entries, walks):
        own, order, own_norms = _step_kernels(builder, model, entry, both, will_run)
        norms += own_norms
        kernels += [kernel for kernel in own if kernel.count]
        replaced += [kernel for kernel in own if not kernel.count]
        given, ours, theirs = both[RULE].given_bytes, *(w.working_bytes for w in both.values())
        modules = [next(iter(call.modules), "") for call in both[RULE].calls]
        phases.append(ModelStep(entry.phase, order, given, ours, theirs, modules * any(modules)))
    if tunes:
        add_candidates(builder, norms)
        add_dependent_launch(builder, norms)
    profile = builder.profile(title, kernels + replaced)
    profile.kernels = kernels
    profile.replaced = replaced
    profile.steps = phases
    for step in phases if tunes else ():
        sequence = sequence_of(step.name, [k for k in kernels if k.phase == step.name], step.order)
        profile.sequences += [sequence] if sequence else []
    profile.notes += [*model.notes, *dict.fromkeys(note for each in every for note in each.notes)]
    if model.default is not None:
        default = with_views(model.default)
        for entry, both in zip(model.entries, walks):
            copying = walk(default, entry.function, entry.sizes, entry.shape)
            profile.notes += _copies_of_weights(entry.phase, copying, both[STOCK])
    return profile


def _copies_of_weights(phase: str, default: Walk, stock: Walk) -> list[str]:
    """Return a note on what TVM's default pipeline does beyond the profile's stock build."""

    def moved(walked: Walk) -> int:
        kernels = (call for call in walked.calls if call.func is not None)
        return sum(traffic(call.func, call.arguments, call.repeated).bytes for call in kernels)

    launches = len(default.calls) - len(stock.calls)
    size = moved(default) - moved(stock)
    note = (
        f"{phase}: TVM's default pipeline also copies weights in each step, in {launches} more "
        f"kernel calls that move {size / 2**20:.2f} MiB. get_pipeline does not, and stock is "
        "counted without them too."
    )
    return [note] if launches > 0 else []


def _check_sizes(walks: list[Walk], asked: Sequence[str]) -> None:
    """Refuse a size that the model lacks, and ask for those that it needs."""
    places = {name: place for each in reversed(walks) for name, place in each.names.items()}

    def described(names: Iterable[str]) -> str:
        each = (f"`{name}` ({places[name]})" if places[name] else f"`{name}`" for name in names)
        return ", ".join(each) or "none"

    symbols = {symbol for each in walks for symbol in each.symbols}
    if unknown := [name for name in asked if name not in {*places, *symbols}]:
        raise ProfileError(f"the model has no size `{unknown[0]}`, only: {described(places)}")
    if missing := list(dict.fromkeys(name for each in walks for name in each.missing)):
        names = ", ".join(f"`{name}`" for name in missing)
        needs = f"the extent {names} needs" if len(missing) == 1 else f"each of {names} needs"
        option = shlex.join(f"{name}=N" for name in missing)
        raise ProfileError(
            f"{needs} a positive size: give --size {option} (`sizes` in Python) for "
            f"{described(missing)}"
        )


def _step_kernels(
    builder: Builder, model: Model, entry: Entry, walks: dict[str, Walk], will_run: bool
) -> tuple[list[Kernel], list[int], list[Tunable]]:
    """Return the shipped kernels and those that they replace, the order of calls, and the norms."""
    keyed = {build: _keyed(walked) for build, walked in walks.items()}
    distinct: dict[object, _Distinct] = {}
    for build, calls in keyed.items():
        for key, call in calls:
            found = distinct.setdefault(key, _Distinct(call))
            found.counts[build] += 1
            if build == RULE or not found.counts[RULE]:
                found.places.update(dict.fromkeys(call.places))
                found.modules.update(dict.fromkeys(call.modules))

    replaces: dict[object, Counter[object]] = defaultdict(Counter)
    for old, new in sorted(successors(keyed[STOCK], keyed[RULE]).items()):
        (old_key, _), (new_key, _) = keyed[STOCK][old], keyed[RULE][new]
        if distinct[new_key].is_norm:
            replaces[new_key][old_key] += 1
    compared = {old for each in replaces.values() for old in each}
    namings = (
        (
            with_operator(each.call.name, [distinct[old].call.name for old in replaces[key]]),
            each.named_by,
        )
        for key, each in distinct.items()
    )
    names = dict(zip(distinct, names_of(list(namings))))

    kernels = []
    norms = []
    for index, (key, each) in enumerate(distinct.items(), 1):
        stop_if_interrupted()
        logger.info("compiling %d/%d: %s %s", index, len(distinct), entry.phase, names[key])
        absent = [Variant(STOCK, absent=NOT_COUNTED)]
        kernel = Kernel(entry.phase, names[key], each.counts[RULE], 0, [], absent)
        kernel.symbol = each.call.name
        kernel.stock_count = each.counts[STOCK]
        kernel.replaces = {names[old]: calls for old, calls in replaces[key].items()}
        kernel.modules = list(each.modules)
        if each.call.func is not None:
            _count(kernel, each, model)
            _build(kernel, each, builder, model, will_run or key in compared)
        kernels.append(kernel)
        if kernel.reference and builder.on_gpu:
            weights = frozenset.intersection(*(c.weights for k, c in keyed[RULE] if k == key))
            norms.append(Tunable(kernel, each.call.func, range(len(kernel.arguments)), weights))
    positions = {key: at for at, key in enumerate(distinct)}
    return kernels, [positions[key] for key, _ in keyed[RULE]], norms


def _keyed(walked: Walk) -> list[Keyed]:
    keys: dict[tirx.PrimFunc, object] = {}
    calls: list[Keyed] = []
    for call in walked.calls:
        if call.func is None:
            calls.append((call.name, call))
            continue
        if call.func not in keys:
            plain = call.func.without_attr(compat.GLOBAL_SYMBOL).without_attr(compat.OP_PATTERN)
            keys[call.func] = tvm_ffi.StructuralKey(plain)
        calls.append(((keys[call.func], repr(call.arguments), call.repeated), call))
    return calls


def _count(kernel: Kernel, each: _Distinct, model: Model) -> None:
    """Fill in what its function alone tells."""
    arguments = each.call.arguments
    is_checked_write = each.is_norm and any(argument.role == "updated" for argument in arguments)

    def as_filled(at: int, argument: Argument) -> Argument:
        is_given = argument.role in ("input", "updated")
        # Random indices would reach outside their table.
        if not (each.traffic.has_look_up and is_given and "int" in argument.dtype):
            return argument
        # Two rows that were written to one place would leave no result to check.
        limit = each.traffic.index_limits.get(at, 0)
        counts_up = is_checked_write and argument.shape and argument.shape[-1] <= limit
        return replace(argument, role="index", value=0 if counts_up else None)

    kernel.arguments = [as_filled(at, argument) for at, argument in enumerate(arguments)]
    kernel.bytes = each.traffic.bytes
    kernel.operations = each.operations
    kernel.declined = model.declined.get(each.call.name) if kernel.count else None


def _build(kernel: Kernel, each: _Distinct, builder: Builder, model: Model, compiles: bool) -> None:
    """Fill in its launches and its variants. Only a norm is compiled in any case."""
    func = each.call.func
    assert func is not None
    arguments = each.call.arguments
    steps = [(func, range(len(arguments)))]
    if NORM_ATTRIBUTE in func.attrs:  # the user's own pipeline has applied the rule
        launches = builder.launches(func, arguments, [])
        kernel.launches, kernel.grid = _summary(launches)
        kernel.stock_launches, kernel.stock_grid = kernel.launches, kernel.grid
        kernel.plan = str(explain(func, builder.target))
        ours = builder.variant(RULE, steps, launches=launches)
        kernel.variants = [ours, *builder.floors(kernel.bytes)]
        return
    stock = []
    if kernel.stock_count or not each.is_norm:  # or stock never sees this function
        launches = builder.launches(func, arguments, model.stock_schedule)
        kernel.stock_launches, kernel.stock_grid = _summary(launches)
        stock = [Variant(STOCK)]
        if compiles or each.is_norm or kernel.declined:
            stock = [
                builder.variant(STOCK, steps, schedule=model.stock_schedule, launches=launches)
            ]
    if not each.is_norm:
        kernel.launches, kernel.grid = kernel.stock_launches, kernel.stock_grid
        kernel.variants = stock
        return

    if builder.on_gpu:
        kernel.plan = str(builder.rule.plan_of(func, builder.target))
    launches = builder.launches(func, arguments, [dl.ApplyDefaultSchedule(builder.rule)])
    kernel.launches, kernel.grid = _summary(launches)
    try:
        kernel.reference = builder.reference(func)
    except Exception as error:  # a norm that cannot be checked is not timed
        kernel.variants = [Variant(RULE, error=first_line(error))]
        return
    ours = builder.variant(RULE, steps, builder.rule, launches=launches)
    kernel.variants = [ours, *stock, *builder.floors(kernel.bytes)]


def _summary(launches: list[Launch] | None) -> tuple[int | None, LaunchGrid | None]:
    """Return their number and the largest grid. A smaller one need not move most of the bytes."""
    if not launches:
        return None, None
    grids = [launch.grid for launch in launches if launch.grid]
    is_known = len(grids) == len(launches)
    return len(launches), max(grids, key=lambda grid: grid.blocks) if is_known else None
