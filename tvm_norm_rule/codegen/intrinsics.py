"""The CUDA instructions that TIR has no form for in every supported TVM, as device functions."""

import re
from collections.abc import Iterable

from tvm import tirx

from .. import compat
from ..compat import Buffer, Expr
from .tir import Stmts

VECTOR_TYPES = {8: "uint2", 16: "uint4"}  # by their bytes
_PREFIX = "norm_rule_"
_WAIT = "wait_for_earlier_kernels"
# The system call of PTX behind `assert`. Only NVRTC declares it by itself.
_ASSERT_FAIL = """
#ifndef __CUDACC_RTC__
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);
#endif"""


def wait_for_earlier_kernels(tensors: Iterable[Buffer]) -> Stmts:
    """Wait until the kernels in front have ended. No access to `tensors` moves across it."""
    body = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
    # Until its pointer escapes, an input counts as constant, and its loads move freely.
    escape = 'asm volatile("" :: "l"(tensor) : "memory");'
    exposed = [_call("expose", escape, tensor=tirx.address_of(tensor[0])) for tensor in tensors]
    return [*exposed, _call(_WAIT, body)]


def is_wait(call: Expr) -> bool:
    """Return whether the call is the wait of a dependent launch."""
    name = getattr(call.args[0], "value", None) if call.args else None
    return isinstance(name, str) and name == _PREFIX + _WAIT


def let_next_kernel_start() -> tirx.Stmt:
    """Allow the next launch. In front of the wait, that could overlap the kernel before this."""
    body = 'asm volatile("griddepcontrol.launch_dependents;" ::: "memory");'
    return _call("let_next_kernel_start", body)


def stop_unless(condition: Expr, message: str) -> tirx.Stmt:
    """Stop the kernel unless the condition holds, as CUDA's `assert` does.

    The driver prints the message, and the process's next CUDA call fails.
    """
    name = _PREFIX + "stop"
    body = '__assertfail(message, "", 0, "", sizeof(char));'
    source = _ASSERT_FAIL + _definition("void", name, "const char* message", body)
    # TVM puts a string between quotes as it is.
    text = re.sub(r'[^ -~]|["\\]', "?", message)
    stop = tirx.Evaluate(compat.cuda_func_call(name, text, source_code=source))
    return tirx.IfThenElse(tirx.Not(condition), stop, None)


def start_copy(shared: Expr, source: Expr) -> tirx.Stmt:
    """Start an asynchronous 16-byte copy from global to shared memory."""
    body = (
        'asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: '
        '"r"((unsigned)__cvta_generic_to_shared(to)), '
        '"l"(__cvta_generic_to_global(source)) : "memory");'
    )
    return _call("start_copy", body, to=shared, source=source)


def wait_for_copies() -> tirx.Stmt:
    """Wait for this thread's outstanding cp.async copies."""
    return _call("wait_for_copies", 'asm volatile("cp.async.wait_all;" ::: "memory");')


def load_streaming(size: int, registers: Expr, source: Expr) -> tirx.Stmt:
    """Load so many bytes, with the hint that the cache should evict them first."""
    body = "*({0}*)to = __ldcs(({0}*)source);".format(VECTOR_TYPES[size])
    return _call(f"load_streaming_{size}", body, to=registers, source=source)


def store_streaming(size: int, to: Expr, registers: Expr) -> tirx.Stmt:
    """Store so many bytes, with the hint that the cache should evict them first."""
    body = "__stcs(({0}*)to, *({0}*)source);".format(VECTOR_TYPES[size])
    return _call(f"store_streaming_{size}", body, to=to, source=registers)


def copy_vector(size: int, to: Expr, source: Expr) -> tirx.Stmt:
    """Copy so many bytes in one access, between addresses that TVM cannot see are aligned."""
    body = "*({0}*)to = *({0}*)source;".format(VECTOR_TYPES[size])
    return _call(f"copy_{size}", body, to=to, source=source)


def low_bits_of(address: Expr) -> Expr:
    """Return the low byte of an address, as an int32."""
    name = _PREFIX + "low_bits_of"
    body = "return (unsigned long long)address & 255;"
    source = _definition("int", name, "const void* address", body)
    return compat.cuda_func_call(name, address, source_code=source, return_type="int32")


def hide(size: int, registers: Expr, behind: Expr) -> tirx.Stmt:
    """Add 0 to so many bytes of registers, once the value `behind` is known.

    Neither nvcc nor ptxas knows that `blockIdx.z` is 0.
    """
    name = f"{_PREFIX}hide_{size}"
    kind = "unsigned" if size == 4 else "unsigned short"
    body = f"*({kind}*)held += __float_as_uint(behind) & blockIdx.z;"
    source = _definition("void", name, "void* held, float behind", body)
    call = compat.cuda_func_call(name, registers, behind.astype("float32"), source_code=source)
    return tirx.Evaluate(call)


def mixed(count: int, registers: Expr) -> Expr:
    """Return a float32 that cannot be computed before so many registers are."""
    name = f"{_PREFIX}mixed_{count}"
    words = " ^ ".join(f"((unsigned*)held)[{at}]" for at in range(count))
    body = f"return __uint_as_float({words});"
    source = _definition("float", name, "void* held", body)
    return compat.cuda_func_call(name, registers, source_code=source, return_type="float32")


def opaque(value: Expr) -> Expr:
    """Return an integer of which TVM knows nothing, though nvcc does."""
    dtype = compat.dtype_of(value)
    name = f"{_PREFIX}opaque_{dtype}"
    source = _definition(f"{dtype}_t", name, f"{dtype}_t value", "return value;")
    return compat.cuda_func_call(name, value, source_code=source, return_type=dtype)


def extreme_with_nan(op: str, a: Expr, b: Expr) -> Expr:
    """Return the "max" or "min" of two float32 values, which is NaN if either is."""
    name = f"{_PREFIX}{op}_with_nan"
    body = f'asm("{op}.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));\n  return a;'
    source = _definition("float", name, "float a, float b", body)
    return compat.cuda_func_call(name, a, b, source_code=source, return_type="float32")


def _call(name: str, body: str, **pointers: Expr) -> tirx.Stmt:
    name = _PREFIX + name
    source = _definition("void", name, ", ".join(f"void* {each}" for each in pointers), body)
    return tirx.Evaluate(compat.cuda_func_call(name, *pointers.values(), source_code=source))


def _definition(result: str, name: str, parameters: str, body: str) -> str:
    return f"\n__forceinline__ __device__ {result} {name}({parameters}) {{\n  {body}\n}}\n"
