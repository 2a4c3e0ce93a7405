"""TVM's names for its nodes and attributes, and all that differs between its versions.

mlc-llm's wheels carry a TVM from between two releases, so each difference is detected on its own
and version numbers are never compared.
"""

import inspect
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache
from typing import Any

import tvm

_SUPPORTED = "tvm_norm_rule needs Apache TVM 0.25, 0.26 or 0.27"
if not (hasattr(tvm, "tirx") and hasattr(tvm.tirx, "Bind")):
    raise ImportError(f"{_SUPPORTED}; found {getattr(tvm, '__version__', 'another `tvm`')}")
if tvm.get_global_func("tirx.PrimFunc", allow_missing=True) is None:
    raise ImportError(f"{_SUPPORTED} with its compiler; this TVM has only the runtime")

import tvm_ffi
from tvm import relax, tirx
from tvm.backend.cuda.op import cuda_func_call as cuda_func_call


def _first(*paths: str) -> Any:
    """Return the first of these attributes of `tvm` that exists."""
    for path in paths:
        found = tvm
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is not None:
            return found
    raise ImportError(f"{_SUPPORTED}; found {tvm.__version__}, which has no tvm.{paths[0]}")


Expr = Any
Buffer = Any

Analyzer = _first("sym.Analyzer", "arith.Analyzer")
Call = _first("tirx.Call", "ir.Call")
Load = _first("ir.TensorLoad", "tirx.BufferLoad")
SBlock = _first("s_tir.SBlock", "tirx.SBlock")
SBlockRealize = _first("s_tir.SBlockRealize", "tirx.SBlockRealize")
Schedule = _first("s_tir.Schedule")
RelaxConstant = _first("relax.Constant", "ir.GenericConst")
TensorType = _first("relax.TensorStructInfo", "relax.TensorType")
ShapeType = _first("relax.ShapeStructInfo", "relax.ShapeType")

# Attributes of a PrimFunc.
GLOBAL_SYMBOL = "global_symbol"  # also of a Relax function; only a public one has it
IS_SCHEDULED = "tirx.is_scheduled"
IS_HOST_FUNCTION = "tirx.is_host_func"
OP_PATTERN = "op_pattern"
BROADCAST, REDUCTION, OPAQUE = 1, 3, 8  # some of its values, from OpPatternKind
# Those of a kernel that is written out in TIR, and that FuseOps is to leave by itself.
KERNEL_ATTRIBUTES = {"s_tir": True, "tirx.noalias": True, OP_PATTERN: OPAQUE}
LAUNCH_ATTRIBUTE = "tirx.kernel_launch_params"
DEPENDENT_LAUNCH = "tirx.use_programtic_dependent_launch"  # one of its values, as TVM spells it
# Attributes of a Relax function.
PRIMITIVE = "Primitive"  # it is to become one kernel
CODEGEN = "Codegen"  # a library implements it
NUM_INPUT = "num_input"  # its further parameters are weights
# The Relax operators that call a PrimFunc.
IN_PLACE = "call_tir_inplace"
TIR_CALLS = ("call_tir", IN_PLACE)
WHOLE_NORMS = ("nn.rms_norm", "nn.layer_norm")
# The attribute of a Relax operator that lowers it to TIR.
LEGALIZER = "FLegalize"
# Keys of an AttrStmt.
MIN_BLOCKS_PER_SM = "tirx.launch_bounds_min_blocks_per_sm"
STORAGE_ALIGNMENT = "storage_alignment"
# Intrinsics.
POWER = "tirx.pow"
BIT_CAST = "tirx.reinterpret"
SQRT = "tirx.sqrt"
RSQRT = "tirx.rsqrt"
SIGMOID = "tirx.sigmoid"
PURE_EXTERN = "tirx.call_pure_extern"
LAZY_SELECT = tirx.if_then_else(tirx.Var("any", "bool"), 0, 1).op.name
_ADDRESS_OF = "tirx.address_of"


class Op(Enum):
    """TIR's scalar operations, by the name of their node."""

    ADD = "Add"
    SUB = "Sub"
    MUL = "Mul"
    DIV = "Div"
    MOD = "Mod"
    FLOOR_DIV = "FloorDiv"
    FLOOR_MOD = "FloorMod"
    MIN = "Min"
    MAX = "Max"
    EQ = "EQ"
    NE = "NE"
    LT = "LT"
    LE = "LE"
    GT = "GT"
    GE = "GE"
    AND = "And"
    OR = "Or"
    NOT = "Not"
    LEFT_SHIFT = "LShift"
    RIGHT_SHIFT = "RShift"
    BITWISE_AND = "BitwiseAnd"
    BITWISE_OR = "BitwiseOr"
    BITWISE_XOR = "BitwiseXor"
    BITWISE_NOT = "BitwiseNot"
    CAST = "Cast"
    SELECT = "Select"


_OPS = {op.value: op for op in Op}


def op_of(expr: Expr) -> Op | None:
    """Return the operation of a TIR node, or None for a load, a call, a variable or a number."""
    return _OPS.get(type(expr).__name__)


def operands_of(expr: Expr) -> tuple[Expr, ...]:
    """Return the operands of a node that has an `Op`."""
    op = op_of(expr)
    if op is Op.CAST:
        return (expr.value,)
    if op is Op.SELECT:
        return expr.condition, expr.true_value, expr.false_value
    return (expr.a,) if op in (Op.NOT, Op.BITWISE_NOT) else (expr.a, expr.b)


def operation(op: Op, dtype: str, operands: Sequence[Expr]) -> Expr:
    """Build the node as it is. Python's operators would fold constants and convert types."""
    return tirx.Cast(dtype, *operands) if op is Op.CAST else getattr(tirx, op.value)(*operands)


def intrinsic_of(call: Expr) -> str:
    """Return the name of the intrinsic that a TIR call calls, or "" for another callee."""
    return str(call.op.name) if isinstance(call.op, tvm.ir.Op) else ""


def is_arithmetic(call: Expr) -> bool:
    """Return whether a TIR call's result depends on the values of its arguments alone."""
    if intrinsic_of(call) in ("", _ADDRESS_OF):
        return False
    return bool(call.op.get_attr("TCallEffectKind") == tirx.CallEffectKind.Pure.value)


def is_scheduled(func: tirx.PrimFunc) -> bool:
    return bool(func.attrs.get(IS_SCHEDULED))


def is_ordinary_function(func: tvm.ir.BaseFunc) -> bool:
    """Return whether it is a Relax function that is neither one kernel nor a library's."""
    if not isinstance(func, relax.Function):
        return False
    return not func.attrs.get(PRIMITIVE) and CODEGEN not in func.attrs


def dtype_of(expr: Expr) -> str:
    """Return the type of a TIR expression."""
    return str(getattr(expr.ty, "dtype", "handle") if hasattr(expr, "ty") else expr.dtype)


def loaded_buffer(load: Expr) -> Buffer:
    return load.source if hasattr(load, "source") else load.buffer


def choice(expr: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Return the condition and the two sides of a `Select` or an `if_then_else`."""
    if isinstance(expr, tirx.Select):
        return expr.condition, expr.true_value, expr.false_value
    is_lazy = isinstance(expr, Call) and intrinsic_of(expr) == LAZY_SELECT
    return tuple(expr.args) if is_lazy else None


def buffer_params(func: tirx.PrimFunc) -> list[Buffer | None]:
    """Return the buffer behind each parameter, or None for a scalar."""
    if hasattr(tirx, "BufferType"):
        return [p if is_buffer(p) else None for p in func.params]
    return [func.buffer_map.get(p) for p in func.params]


def is_buffer(var: tirx.Var) -> bool:
    return hasattr(tirx, "BufferType") and isinstance(var.ty, tirx.BufferType)


def is_number(var: tirx.Var) -> bool:
    """Return whether a variable is neither a tensor nor, as in TVM 0.25, the pointer to one."""
    return not is_buffer(var) and dtype_of(var) != "handle"


def scheduled_kernel(params: Sequence[Any], body: tirx.Stmt) -> tirx.PrimFunc:
    """Return a function that neither FuseOps nor a schedule rule changes."""
    if not isinstance(body, SBlockRealize):  # RewriteDataflowReshape insists on a root block
        body = SBlockRealize([], True, SBlock([], [], [], "root", body))
    return tirx.PrimFunc(params, body).with_attr({**KERNEL_ATTRIBUTES, IS_SCHEDULED: True})


def params_of(func: tirx.PrimFunc) -> list[Any]:
    """Return its buffers and numbers, as PrimFunc's constructor takes them."""
    pairs = zip(func.params, buffer_params(func))
    return [param if buffer is None else buffer for param, buffer in pairs]


def with_outputs(func: tirx.PrimFunc, outputs: Sequence[Buffer]) -> tirx.PrimFunc:
    """Return the function with further outputs, where `call_tir` passes them."""
    params = params_of(func)
    tensors = sum(buffer is not None for buffer in buffer_params(func))
    end = tensors if _passes_sizes_apart() else len(params)
    return tirx.PrimFunc([*params[:end], *outputs, *params[end:]], func.body, attrs=func.attrs)


def flat_view(buffer: Buffer, size: Expr) -> tuple[Buffer, tirx.Stmt]:
    """Return a one-dimensional alias of `buffer`, and the statement that declares it."""
    view = tirx.decl_buffer(
        (size,),
        buffer.dtype,
        f"{buffer.name}_flat",
        data=buffer.data,
        data_alignment=buffer.data_alignment,
        layout=None,
    )
    if hasattr(tirx, "BufferType"):
        return view, tirx.DeclBuffer(view, data=buffer.data)
    return view, tirx.DeclBuffer(view)


def walk(node: Any, visit: Callable[[Any], None]) -> None:
    """Call `visit` on every statement and expression under a TIR node."""
    if hasattr(tirx, "stmt_functor"):
        tirx.stmt_functor.post_order_visit(node, visit)
    else:
        tvm_ffi.structural_walk(node, visit)


def nodes_in(stmt: tirx.Stmt, kinds: Any) -> list[Any]:
    found: list[Any] = []
    walk(stmt, lambda node: found.append(node) if isinstance(node, kinds) else None)
    return found


def map_nodes(stmt: tirx.Stmt, kinds: tuple[Any, ...], rewrite: Callable[[Any], Any]) -> tirx.Stmt:
    """Replace each node of those kinds by `rewrite(node)`, from the inside out."""
    if hasattr(tirx, "stmt_functor"):
        keys = [kind.__tvm_ffi_type_info__.type_key for kind in kinds]
        return tirx.stmt_functor.ir_transform(stmt, None, rewrite, keys)
    return tvm_ffi.structural_map(stmt, (kinds, rewrite))


def is_same(a: Expr, b: Expr) -> bool:
    """Return whether two expressions are written alike, in the same variables and buffers."""
    if not tvm_ffi.structural_equal(a, b):
        return False
    # Before TVM 0.27, any two buffers of one shape and type compare as equal.
    loads = (nodes_in(tirx.Evaluate(each), Load) for each in (a, b))
    own, others = (list(dict.fromkeys(map(loaded_buffer, each))) for each in loads)
    return len(own) == len(others) and all(x.same_as(y) for x, y in zip(own, others))


def name_of(var: Any) -> str:
    return str(var.name if hasattr(var, "name") else var.name_hint)


def pointee(expr: Expr) -> Any:
    """Return what TVM's attributes call a buffer's `data`. Anything else is returned as it is."""
    is_data = isinstance(expr, Call) and intrinsic_of(expr) == "tirx.buffer_data"
    return expr.args[0] if is_data else expr


def is_within(index: Expr, size: Expr) -> Expr:
    """Return `0 <= index < size`, in the one spelling by which equal checks are seen to be so."""
    index, size = (each.astype("int64") for each in (index, size))
    return tirx.And(tirx.LE(tirx.const(0, "int64"), index), tirx.LT(index, size))


def message_of(stmt: tirx.AssertStmt) -> str:
    return "".join(str(part.value) for part in stmt.message_parts)


def assertion(condition: Expr, message: str, error: str = "ValueError") -> tirx.Stmt:
    """Return a statement that raises that error on the host unless the condition holds."""
    text = _first("ir.StringImm", "tirx.StringImm")
    try:  # versions take the first two arguments in either order
        return tirx.AssertStmt(text(error), condition, [text(message)])
    except TypeError:
        return tirx.AssertStmt(condition, text(error), [text(message)])


@cache
def keeps_launch_attribute() -> bool:
    """Return whether a request for dependent launch reaches the kernels, as from 0.26 on."""
    cuda = {"kind": "cuda", "arch": "sm_90"}
    target = tvm.target.Target(cuda, host="llvm")
    on_device = tirx.AttrStmt(tvm.target.Target(cuda), "target", tirx.const(0), tirx.Evaluate(0))
    attributes = {GLOBAL_SYMBOL: "main", "target": target, LAUNCH_ATTRIBUTE: [DEPENDENT_LAUNCH]}
    mod = tvm.IRModule({"main": tirx.PrimFunc([], on_device).with_attr(attributes)})
    kernel = tirx.transform.SplitHostDevice()(mod)["main_kernel"]
    return DEPENDENT_LAUNCH in kernel.attrs.get(LAUNCH_ATTRIBUTE, ())


def op_name(expr: relax.Expr) -> str:
    """Return the operator that `expr` calls, such as "add" or "nn.rms_norm", or else ""."""
    is_op = isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op)
    return expr.op.name.removeprefix("relax.") if is_op else ""


def type_of(expr: relax.Expr) -> Any:
    """Return the type of a Relax expression, with its shape."""
    return expr.struct_info if hasattr(expr, "struct_info") else expr.ty


def tensor_dtype(expr: relax.Expr) -> str:
    dtype = type_of(expr).dtype
    return str(getattr(dtype, "dtype", dtype))


def constant_data(expr: relax.Expr) -> tvm.runtime.Tensor | None:
    """Return the tensor in a Relax constant, or None for anything else."""
    if not isinstance(expr, RelaxConstant):
        return None
    data = expr.data if RelaxConstant.__name__ == "Constant" else expr.value
    return data if isinstance(data, tvm.runtime.Tensor) else None


def legalizes_to_scalar(expr: relax.Expr) -> bool:
    """Return whether LegalizeOps writes this operand of an arithmetic operator into the TIR."""
    convert = _first("relax.transform.legalize_ops.common._try_convert_to_scalar_const")
    return isinstance(convert(expr), (tirx.IntImm, tirx.FloatImm))


def unwrapped(expr: relax.Expr) -> Any:
    """Return the TIR in a scalar argument of a Relax call, or any other argument as it is."""
    return expr.value if type(expr).__name__ == "PrimValue" else expr


def is_scalar(expr: relax.Expr) -> bool:
    """Return whether this argument of a Relax call is a TIR expression."""
    if hasattr(relax, "PrimValue"):
        return isinstance(expr, relax.PrimValue)
    return bool(tvm.ir.is_prim_expr(expr))


def prim_value(number: int) -> relax.Expr:
    """Return the number as a scalar argument of a Relax call."""
    return as_argument(tirx.IntImm("int64", number))


def as_argument(value: Expr) -> relax.Expr:
    """Return a TIR expression as a scalar argument of a Relax call."""
    return relax.PrimValue(value) if hasattr(relax, "PrimValue") else value


@cache
def _passes_sizes_apart() -> bool:
    """Return whether a call's sizes come behind its outputs, as in 0.25."""
    return "tir_vars" in inspect.signature(relax.call_tir).parameters


def call_tir(
    callee: tvm.ir.GlobalVar,
    tensors: list[relax.Expr],
    results: list,
    sizes: list[Expr],
    in_place: Sequence[int] = (),
) -> relax.Call:
    """Call a PrimFunc. `in_place` has the tensor that each result is, or -1 for a new one."""
    args = relax.Tuple(tensors if _passes_sizes_apart() else [*tensors, *sizes])
    apart = [sizes or None] if _passes_sizes_apart() else []
    if any(at >= 0 for at in in_place):
        return relax.call_tir_inplace(callee, args, list(in_place), results, *apart)
    return relax.call_tir(callee, args, results, *apart)


def tensor_args(call: relax.Call) -> list[relax.Expr]:
    """Return what a `call_tir` passes beside its sizes."""
    return [arg for arg in call.args[1].fields if not is_scalar(arg)]


def scalar_args(call: relax.Call) -> list[Expr]:
    """Return the sizes that a `call_tir` passes beside its tensors."""
    if len(call.args) > 2:
        return list(call.args[2].values)
    return [unwrapped(arg) for arg in call.args[1].fields if is_scalar(arg)]


def with_args(
    call: relax.Call, args: Sequence[relax.Expr], span: tvm.ir.Span | None = None
) -> relax.Call:
    """Return a Relax call like `call`, on other arguments."""
    types = call.sinfo_args if hasattr(call, "sinfo_args") else call.ty_args
    return relax.Call(call.op, list(args), call.attrs, types, span or call.span)


def attributes_of(call: relax.Call) -> dict[str, Any]:
    """Return the attributes of a Relax call, by the names that its operator takes them."""
    fields = type(call.attrs).__tvm_ffi_type_info__.fields
    return {field.name: getattr(call.attrs, field.name) for field in fields}


def global_name(name: str, like: tvm.ir.GlobalVar | tirx.PrimFunc) -> tvm.ir.GlobalVar:
    """Return a new name for a function of the same type."""
    var = tvm.ir.GlobalVar(name)
    _first("relax.expr._update_struct_info", "relax.expr._update_type")(var, type_of(like))
    return var


def fuses_sizes_as_arguments() -> bool:
    """Return whether FuseOps keeps the shape behind a kernel that takes a size as an argument."""
    return not tvm.__version__.startswith("0.26.")


@cache
def misjudges_remainders() -> bool:
    """Return whether TVM takes `(8 * x + 2) % 10` to be at least 2, as 0.25 does."""
    remainder = (tirx.Var("x", "int32") * 8 + 2) % 10
    return bool(Analyzer().const_int_bound(remainder).min_value > 0)
