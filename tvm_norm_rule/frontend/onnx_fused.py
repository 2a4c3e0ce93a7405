"""The fused operators that ONNX Runtime's optimiser and its model builder put around a norm."""

from collections.abc import Callable

from tvm import relax
from tvm.relax import op

from .. import compat
from .onnx_norms import Node, shape_list
from .spelling import affine, converted, per_channel, standardise, standardise_groups, widened


def _known_shape(node: Node, position: int = 0) -> list:
    if (shape := shape_list(node.inputs[position])) is None:
        raise ValueError(f"{node.name} needs inputs of known shape; give them in shape_dict")
    return shape


def _in_groups(node: Node, x: relax.Expr) -> relax.Expr:
    """Return the group norm of `x` with the node's weights and activation, rounded once."""
    rank = node.rank
    groups = node.attrs["groups"]
    is_last = node.attrs.get("channels_last", 1)
    channel = rank - 1 if is_last else 1
    if isinstance(channels := _known_shape(node)[channel], int) and (
        groups < 1 or channels % groups
    ):
        raise ValueError(f"{node.name} cannot make {groups} groups of {channels} channels")
    pixels = [axis for axis in range(1, rank) if axis != channel]
    y = standardise_groups(node.emit, x, groups, channel, pixels, node.eps()).y
    gamma, beta = (per_channel(node.emit, node.inputs[at], rank - 1 - channel) for at in (1, 2))
    y = affine(node.emit, y, gamma, beta)
    if node.attrs["activation"]:
        y = node.emit(op.nn.silu(y))
    return converted(node.emit, y, node.dtype)


def _group_norm(node: Node) -> relax.Expr:
    return _in_groups(node, node.inputs[0])


def _skip_group_norm(node: Node) -> relax.Expr:
    """Return y and the sum. The skip may have one value for each sample and channel."""
    x, _, _, skip, bias = (node.inputs[at] for at in range(5))
    later_axes = 0 if node.attrs.get("channels_last", 1) else node.rank - 2
    if compat.type_of(skip).ndim == 2:
        first = 2 if later_axes else 1
        skip = node.emit(op.expand_dims(skip, list(range(first, first + node.rank - 2))))
    total = node.emit(op.add(x, skip))
    if bias is not None:
        total = node.emit(op.add(total, per_channel(node.emit, bias, later_axes)))
    return relax.Tuple([_in_groups(node, total), total])


def _embed_layer_norm(node: Node) -> relax.Expr:
    """Return y, the number of tokens in each sample's mask, and the sum of the embeddings."""
    tokens, segments, words, places, kinds, gamma, beta, mask, positions = (
        node.inputs[at] for at in range(9)
    )
    batch, length = _known_shape(node)
    if positions is None:
        of_places = op.strided_slice(places, [0], [0], [length], assume_inbound=True)
    else:
        of_places = op.take(places, positions, axis=0)
    total = node.emit(op.add(op.take(words, tokens, axis=0), of_places))
    if segments is not None:
        total = node.emit(op.add(total, op.take(kinds, segments, axis=0)))
    y = affine(node.emit, standardise(node.emit, total, [-1], node.eps(1e-12)).y, gamma, beta)
    counts = op.zeros([batch], "int32") if mask is None else op.sum(mask, [1])
    return relax.Tuple([converted(node.emit, y, compat.tensor_dtype(words)), counts, total])


def _rms_in_runs(node: Node, runs: list) -> relax.Expr:
    """Return the input in float32 with its last axis split into `runs`, each run normalised."""
    x = node.emit(op.reshape(node.inputs[0], [*_known_shape(node)[:-1], *runs]))
    return standardise(node.emit, x, [-1], node.eps(), centre=False).y


def _gated_rms_norm(node: Node) -> relax.Expr:
    shape = _known_shape(node)
    (width,) = _known_shape(node, 1)
    activations = {b"silu": op.nn.silu, b"swish": op.nn.silu, b"sigmoid": op.sigmoid}
    if (name := node.attrs.get("activation", b"silu")) not in activations:
        raise ValueError(f"GatedRMSNorm has no activation {name.decode()!r}")
    y = affine(node.emit, _rms_in_runs(node, [shape[-1] // width, width]), node.inputs[1], None)
    gate = activations[name](widened(node.emit, node.inputs[2]))
    return converted(node.emit, node.emit(op.multiply(op.reshape(y, shape), gate)), node.dtype)


def _branchwise_rms_norm(node: Node) -> relax.Expr:
    shape = _known_shape(node)
    scale = node.inputs[1]
    count = node.attrs.get("num_branches", 0)
    y = _rms_in_runs(node, [count, shape[-1] // count] if count else shape[-1:])
    if scale is not None:
        scale = node.emit(op.reshape(scale, [-1, compat.type_of(y).shape.values[-1]]))
    y = node.emit(op.reshape(affine(node.emit, y, scale, None), shape))
    return converted(node.emit, y, node.dtype)


def _rotary_embedding(node: Node) -> relax.Expr:
    """Convert ONNX's operator or ONNX Runtime's, which has the positions as its second input."""
    if "int" in compat.tensor_dtype(node.inputs[1]):
        x, positions, cos, sin = node.inputs
    else:
        x, cos, sin, positions = (node.inputs[at] for at in range(4))
    if node.attrs.get("is_packed_batching", 0) or node.attrs.get("scale", 1.0) != 1:
        raise ValueError("RotaryEmbedding is supported without packed batching and a scale")
    shape = _known_shape(node)
    half = int(compat.type_of(cos).shape.values[-1])
    if (width := node.attrs.get("rotary_embedding_dim", 0)) not in (0, 2 * half):
        raise ValueError(
            f"RotaryEmbedding has rotary_embedding_dim={width}, so its tables must be "
            f"{width // 2} wide, and not {half}"
        )
    heads_axis, length = (1, shape[2]) if node.rank == 4 else (2, shape[1])
    heads = node.attrs.get("num_heads")  # an input of rank 4 shows them
    if node.rank == 3:
        heads = heads or shape[2] // (2 * half)
        x = node.emit(op.reshape(x, [*shape[:2], heads, shape[2] // heads]))
    if positions is not None and compat.type_of(positions).ndim <= 1:  # that of the first token
        steps = op.arange(0, length, dtype=compat.tensor_dtype(positions))
        positions = node.emit(op.expand_dims(op.add(steps, positions), 0))

    def angles(table: relax.Expr) -> relax.Expr:
        rows = table if positions is None else op.take(table, positions, axis=0)
        return node.emit(op.expand_dims(rows, heads_axis))

    turned = _rotated(node, x, angles(cos), angles(sin), half)
    return op.reshape(turned, shape) if node.rank == 3 else turned


def _rotated(node: Node, x: relax.Expr, cos: relax.Expr, sin: relax.Expr, half: int) -> relax.Expr:
    """Rotate `half` pairs at the start of each head, and pass the rest of it through."""

    def columns(start: int, end: int, step: int = 1) -> relax.Expr:
        return node.emit(op.strided_slice(x, [3], [start], [end], [step]))

    *rows, width = compat.type_of(x).shape.values
    is_interleaved = node.attrs.get("interleaved", 0)
    if is_interleaved:
        a = columns(0, 2 * half, 2)
        b = columns(1, 2 * half, 2)
    else:
        a = columns(0, half)
        b = columns(half, 2 * half)
    parts = [node.emit(a * cos - b * sin), node.emit(a * sin + b * cos)]
    if is_interleaved:
        parts = [node.emit(op.reshape(op.stack(parts, 4), [*rows, 2 * half]))]
    if 2 * half < int(width):
        parts.append(columns(2 * half, int(width)))
    return node.emit(op.concat(parts, 3)) if len(parts) > 1 else parts[0]


CONVERTERS: dict[str, Callable[[Node], relax.Expr]] = {
    "BranchwiseRMSNorm": _branchwise_rms_norm,
    "EmbedLayerNormalization": _embed_layer_norm,
    "GatedRMSNorm": _gated_rms_norm,
    "GroupNorm": _group_norm,
    "RotaryEmbedding": _rotary_embedding,
    "SkipGroupNorm": _skip_group_norm,
}
