"""Tensors that are misaligned, or that are given as both an input and an output."""

import itertools

import numpy as np
import pytest
from support.cuda import Kernel, Model, checked, descriptor, on_gpu, scheduled
from support.norms import Spec, assert_close, relax_module
from tvm import relax


def shifted(array, elements):
    """As a PyTorch slice arrives through DLPack: the offset is in the address itself."""
    room = on_gpu(np.concatenate([np.zeros(elements, array.dtype), array.ravel()]))
    view = room._create_view(array.shape, relative_byte_offset=elements * array.itemsize)
    fields = descriptor(view)
    fields[0], fields[5] = fields[0] + fields[5], 0
    return view


@pytest.mark.parametrize(
    ("spec", "needs"),
    [
        (Spec(("n", 4096), residual=True), [16, 16, 16, 16, 16]),
        (Spec(("n", "h"), "bfloat16", stats=True), [16, 16, 16, 4]),
        (Spec(("n", 4100), "float32", weight="float16", then="float8_e4m3fn"), [16, 8, 4]),
        (Spec(("n", 7)), [2, 2, 2]),
    ],
    ids=["residual", "symbolic", "mixed types", "scalar accesses"],
)
def test_each_misaligned_tensor_is_refused_before_the_launch_or_is_right(spec, needs):
    func, inputs = spec.func(), spec.random_inputs(h=64)
    kernel, arrays = Kernel(scheduled(func)), [*inputs.values(), *spec.empty_outputs(inputs)]
    (want, *_) = spec.run(inputs, kernel)
    for at, need in enumerate(needs):
        for offset in (n for n in (1, 2, 4, 8, 16) if n >= arrays[at].itemsize):
            tensors = list(map(on_gpu, arrays))
            tensors[at] = shifted(arrays[at], offset // arrays[at].itemsize)
            if offset < need:
                with pytest.raises(ValueError, match=f"Misaligned tensor #{at} .* {need} bytes"):
                    checked(kernel.function, *tensors)
            else:
                checked(kernel.function, *tensors)
                assert tensors[len(inputs)].numpy().tobytes() == want.tobytes()
    assert "Misaligned" not in kernel.source and "reinterpret_cast<uint64_t>" not in kernel.source


def test_a_model_names_the_misaligned_tensor():
    kinds = {"x": ((2, 64), "float16"), "w": ((64,), "float16")}
    model = Model(relax_module(lambda x, w: relax.op.nn.rms_norm(x, w, [-1]), **kinds))
    with pytest.raises(ValueError, match=r"Misaligned tensor #1 when calling `rms_norm`"):
        model.run(np.ones((2, 64), "float16"), shifted(np.ones(64, "float16"), 1))


@pytest.mark.parametrize("width", [80, 4096, 8192, 40000, "h"])
@pytest.mark.parametrize(
    "more", [{}, {"centre": True, "then": "add"}], ids=["rms", "layer and add"]
)
def test_any_input_may_be_any_output(width, more):
    spec = Spec(("n", width), residual=True, **more)
    kernel, inputs = Kernel(scheduled(spec.func())), spec.random_inputs(n=2, h=5000)
    wanted = spec.reference(inputs)
    for names in itertools.permutations(sorted(set(inputs) - {"w"}), 2):
        given = {name: array.copy() for name, array in inputs.items()}
        kernel.run(*given.values(), *(given[name] for name in names))
        for name, want in zip(names, wanted):
            assert_close(given[name], want, "float16")
