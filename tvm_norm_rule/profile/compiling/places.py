"""Names a kernel by its place in the model, which the names of its weights tell."""

import re
from collections import Counter
from collections.abc import Sequence

_ROLE = r"(?:^|_)(?:q_weight|q_scale|weight|bias|scale|gamma|beta)\d*$"
_CONTAINERS = r"^(?:(?:p|model|language_model|transformer|encoder|decoder|self_attn|mlp)_)+"
_MOST_PLACES = 3
# What transformers and mlc-llm call the table of tokens, and the layer that may share its weight.
_TOKEN_TABLES = ("embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings", "shared")
_CENTRED_NORMS = ("layer_norm", "group_norm", "instance_norm")
_HEAD = "lm_head"


def place_of(name: str) -> tuple[str, ...]:
    """Return `q_norm` for `model.layers.0.self_attn.q_norm.weight`, and nothing for an input."""
    name, roles = re.subn(_ROLE, "", re.sub(r"[\W_]+", "_", name))
    if not roles:
        return ()
    in_layer = re.split(r"(?:layers?|blocks?|(?<![a-z])h)_\d+_", name)[-1]
    return tuple(filter(None, [re.sub(_CONTAINERS, "", in_layer)]))


def names_a_norm(place: str) -> bool:
    return "norm" in place.lower()


def untied(place: str, looks_up: bool, sums_products: bool) -> str:
    """Name a tied weight by its use. A module has just one of its two names for both."""
    if sums_products and not looks_up and place.endswith(_TOKEN_TABLES):
        return _HEAD
    return _TOKEN_TABLES[0] if looks_up and place == _HEAD else place


def with_operator(symbol: str, replaced: Sequence[str]) -> str:
    """Name a norm's kernel after its operator. To the rule, all of those are layer norms."""
    operators = (name for name in _CENTRED_NORMS if any(name in each for each in replaced))
    return symbol.replace("layer_norm", next(operators, "layer_norm"))


def names_of(kernels: Sequence[tuple[str, Sequence[str]]]) -> list[str]:
    """Return a distinct name for each of a step's kernels, given TVM's name and its places."""
    seen: Counter[str] = Counter()
    names = []
    for symbol, places in kernels:
        # TVM numbers its names to keep them apart across the module.
        name = re.sub(r"^fused_|\d+(?=_|$)", "", symbol)
        if not all(place in name for place in places):
            places = sorted(places, key=lambda place: not names_a_norm(place))
            name = "+".join([*places[:_MOST_PLACES], *["more"] * (len(places) > _MOST_PLACES)])
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return names
