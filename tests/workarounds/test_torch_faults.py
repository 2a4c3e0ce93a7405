"""Each kind of fault in TVM's PyTorch importer gives PyTorch's result here, or an error.

A failure of a test whose name has "tvm_still" means that TVM is fixed, and a workaround can go.
"""

import numpy as np
import pytest
import tvm
from support.cuda import Model
from support.graphs import HOST
from support.norms import numpy_type
from tvm import relax

import tvm_norm_rule
from tvm_norm_rule import from_exported_program

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def exported(torch, forward, *args, dynamic=None, **options):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, *a, **k: forward(*a, **k)})()
    return torch.export.export(module, args, options, dynamic_shapes=dynamic and (dynamic,))


def as_numpy(tensor):
    dtype = numpy_type(str(tensor.dtype).removeprefix("torch."))
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy().astype(dtype)


def on_cpu(mod, pipeline=tvm_norm_rule.get_pipeline):
    main = relax.VirtualMachine(tvm.compile(mod, HOST, relax_pipeline=pipeline(HOST)), tvm.cpu())
    return lambda *arrays: [t.numpy() for t in main["main"](*map(tvm.runtime.tensor, arrays))]


def assert_same(got, want):
    want = as_numpy(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    tolerance = {1: 0, 2: 4e-3, 4: 2e-5, 8: 1e-12}[want.itemsize]
    np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, 1e-30)


def F(t):
    return t.nn.functional


def picture(t):
    return t.rand(2, 3, 5, 7) + 1


# Each is a function of torch and its tensors, and a function that makes those.
CASES = {
    "alpha": (lambda t, x, y: t.add(x, y, alpha=2), lambda t: (t.rand(5), t.rand(5))),
    "selu": (lambda t, x: F(t).selu(x), lambda t: (t.randn(9),)),
    "integers times a fraction": (lambda t, x: x * 0.5, lambda t: (t.arange(9),)),
    "integers against a fraction": (lambda t, x: x >= 2.5, lambda t: (t.arange(9),)),
    "true plus true": (lambda t, x: x + x, lambda t: (t.tensor([True, False]),)),
    "a large scalar": (lambda t, x: x * 1e5, lambda t: ((t.rand(9) / 100).half(),)),
    "a wider scalar tensor": (lambda t, x, s: x / s, lambda t: (t.rand(9).half(), t.tensor(0.3))),
    "a product of integers": (lambda t, x: x @ x, lambda t: (t.full((2, 2), 2**20 + 1),)),
    "a product of doubles": (lambda t, x: x @ x, lambda t: (t.rand(3, 3).double(),)),
    "expm1": (lambda t, x: x.expm1(), lambda t: (t.tensor([1e-8, -0.24, 0.26, 9, -99]),)),
    "log1p": (lambda t, x: x.log1p(), lambda t: (t.tensor([1e-8, -0.24, 0.26, 9e30, -1]),)),
    "remainder": (lambda t, x: x % 3.0, lambda t: (t.tensor([1e8, -1e8, -0.5]),)),
    "floor division": (lambda t, x: x // 0.1, lambda t: (t.tensor([1.0, -1, 0.35, t.inf]),)),
    "whole linspace": (
        lambda t, end: t.linspace(4.3, end, 50, dtype=t.int64),
        lambda t: (t.tensor(50.9),),
    ),
    "whole linspace of numbers": (
        lambda t, x: x + t.linspace(-2.7, 9.5, 7, dtype=t.int32),
        lambda t: (t.arange(7),),
    ),
    "crossed bounds": (lambda t, x: x.clamp(1, -1), lambda t: (t.randn(5),)),
    "a negative index": (lambda t, x, i: x[i], lambda t: (t.rand(4, 6), t.tensor([-1, 0, -2]))),
    "paired indices": (
        lambda t, x, i: x[:, i, i] + x[i, :, i].sum(),
        lambda t: (t.rand(3, 3, 3), t.tensor([2, 0])),
    ),
    "a grid of indices": (
        lambda t, x, i: x[:, i[:, None], i[:2]],
        lambda t: (t.rand(2, 3, 4), t.tensor([2, -1, 0])),
    ),
    "unfold": (lambda t, x: F(t).unfold(x, (3, 2)), lambda t: (picture(t),)),
    "nearest": (lambda t, x: F(t).interpolate(x, (3, 9)), lambda t: (picture(t),)),
    "bilinear by a scale": (
        lambda t, x: F(t).interpolate(x, scale_factor=1.7, mode="bilinear"),
        lambda t: (picture(t),),
    ),
    "grid_sample": (
        lambda t, x, grid: F(t).grid_sample(x, grid, align_corners=True),
        lambda t: (picture(t), t.rand(2, 2, 2, 2)),
    ),
    "a 16-bit grid": (
        lambda t, x, grid: F(t).grid_sample(x, grid, "nearest", align_corners=False),
        lambda t: (t.rand(1, 1, 5, 300).half(), t.rand(1, 9, 9, 2).half()),
    ),
    "any of floats": (lambda t, x: x.any(1), lambda t: (t.tensor([[-1.0, 0], [0, 0]]),)),
    "instance_norm": (
        lambda t, x: (F(t).instance_norm(x) * 4).round(),  # PyTorch itself is off by 0.003
        lambda t: ((80000 + t.arange(64.0) % 4).view(2, 2, 16),),
    ),
    "a 16-bit mean": (lambda t, x: x.mean(), lambda t: (t.full((4096,), 20.0).half(),)),
    "a 16-bit range": (
        lambda t, x: x + t.arange(-3000, 3000, dtype=x.dtype)[2990:3010],
        lambda t: (t.zeros(20).half(),),
    ),
    "a sum of nothing": (lambda t, x: x[:, :0].prod() + x[:, :0].sum(1), lambda t: (t.rand(9, 3),)),
    "a NaN": (lambda t, x: x.relu().max(), lambda t: (t.tensor([1, float("nan"), 2]),)),
    "nanmean": (lambda t, x: x.nanmean(), lambda t: (t.tensor([1, t.nan, 2]),)),
    "times zero": (lambda t, x: x * 0 + x[0] * 0, lambda t: (t.tensor([1, t.inf, t.nan]),)),
    "argmax": (lambda t, x: x.argmax(), lambda t: (t.tensor([1, float("nan"), 2, 0]),)),
    "e5m2 overflows": (
        lambda t, x: x.to(t.float8_e5m2).float(),
        lambda t: (t.tensor([1e6, -61440, 61439, 1.1]),),
    ),
}
# TVM has a converter of its own for each only without `run_ep_decomposition`.
WHOLE = {
    "narrow": (lambda t, x: x.narrow(1, 1, 2) * 2, lambda t: (t.rand(2, 4),)),
    "celu": (lambda t, x: F(t).celu(x, 2), lambda t: (t.randn(9),)),
    "std": (lambda t, x: x.std(1), lambda t: (t.rand(3, 4),)),
    "attention's scale": (
        lambda t, x: F(t).scaled_dot_product_attention(x, x, x, scale=3.0),
        lambda t: (picture(t),),
    ),
}


def check(torch, name, importer, pipeline):
    forward, make = (CASES | WHOLE)[name]
    args = make(torch)
    program = exported(torch, lambda *a: forward(torch, *a), *args)
    mod = importer(program, run_ep_decomposition=name not in WHOLE)
    (got,) = on_cpu(mod, pipeline)(*map(as_numpy, args))
    assert_same(got, forward(torch, *args))


@pytest.mark.parametrize("name", CASES | WHOLE)
def test_the_result_is_pytorchs_even_in_tvms_own_pipeline(torch, name):
    check(torch, name, from_exported_program, relax.get_default_pipeline)


# TVM leaves a sum of nothing unwritten, which may be right by chance.
@pytest.mark.parametrize("name", [name for name in CASES | WHOLE if name != "a sum of nothing"])
def test_tvm_still_gets_it_wrong(torch, name):
    from tvm.relax.frontend.torch import from_exported_program as stock

    refusals = {
        "unfold": ValueError,
        "e5m2 overflows": NotImplementedError,
        "true plus true": tvm.error.InternalError,
    }
    with pytest.raises(refusals.get(name, AssertionError)):
        check(torch, name, stock, relax.get_default_pipeline)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda t, x: F(t).dropout(x, 0.5), "draws random numbers.*eval"),
        (lambda t, x: x + t.randn_like(x), "`randn_like.default`.*draws random numbers"),
        (lambda t, x: F(t).avg_pool2d(x, 2, divisor_override=3), "ignores divisor_override=3"),
        (lambda t, x: F(t).conv2d(x.double(), x.double()), r"float32\[.*PyTorch has float64"),
        (
            lambda t, x: F(t).interpolate(x, (2, 2), mode="bilinear", antialias=True),
            "does not antialias",
        ),
    ],
    ids=["dropout", "random", "ignored", "type", "antialias"],
)
def test_what_cannot_be_right_is_refused_with_its_cause(torch, forward, cause):
    program = exported(torch, lambda x: forward(torch, x), picture(torch))
    with pytest.raises(NotImplementedError, match=cause):
        from_exported_program(program)


def test_an_index_beyond_either_end_is_an_error(torch):
    x = torch.rand(4, 6)
    run = on_cpu(from_exported_program(exported(torch, lambda x, i: x[i], x, torch.tensor([0, 1]))))
    for index in (4, -5):
        with pytest.raises(IndexError, match="axis 0 is out of bounds"):
            run(x.numpy(), np.array([0, index]))


def with_dynamic_length(torch, forward, length=None):
    axes = {1: length or torch.export.Dim.DYNAMIC}
    return from_exported_program(exported(torch, forward, torch.rand(2, 8), dynamic=(axes,)))


@pytest.mark.parametrize(
    "index",
    [slice(5), slice(-5, None), slice(2, 5), slice(20), slice(-2), slice(5, None)],
    ids=str,
)
def test_a_slice_is_cut_short_at_any_length(torch, index):
    run = on_cpu(with_dynamic_length(torch, lambda x: x[:, index].exp() + 1))
    for x in (torch.rand(2, length) for length in (1, 3, 5, 8, 25)):
        assert_same(run(x.numpy())[0], x[:, index].exp() + 1)


@pytest.mark.parametrize("pipeline", [tvm_norm_rule.get_pipeline, relax.get_default_pipeline])
@pytest.mark.parametrize(
    ("forward", "right", "wrong", "condition"),
    [
        (lambda x: x + 1 if x.shape[1] > 4 else x, 5, 4, r"5 <= a_0.shape\[1\]"),
        (lambda x: x if x.shape[1] % 2 else x + 1, 4, 3, "% 2 == 0"),
        (lambda x: x[:, :5].reshape(10), 5, 4, r"5 <= a_0.shape\[1\]"),
        (lambda x: x + x.new_ones(2, 12)[:, : x.shape[1]], 11, 13, r"a_0.shape\[1\] <= 1[12]"),
        (lambda x: x[:, 5], 6, 5, r"6 <= a_0.shape\[1\]"),
        (lambda x: x[:, 1:-2] + 1, 4, 2, r"1 <= a_0.shape\[1\] - 2"),
    ],
    ids=["branch", "parity", "slice", "table", "select", "crossed ends"],
)
def test_a_size_that_the_export_has_ruled_out_is_an_error(
    torch, forward, right, wrong, condition, pipeline
):
    run, x = on_cpu(with_dynamic_length(torch, forward), pipeline), torch.rand(2, right)
    assert_same(run(x.numpy())[0], forward(x))
    with pytest.raises(ValueError, match=f"exported only for .*{condition}"):
        run(np.ones((2, wrong), "float32"))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_a_dynamic_size_as_an_operand(torch, dtype):
    def forward(x):
        return (x * x.shape[1] + x.shape[1]) / x.shape[1]

    x = (9 * torch.rand(2, 5)).to(getattr(torch, dtype))
    axes = ({1: torch.export.Dim.DYNAMIC},)
    model = Model(from_exported_program(exported(torch, forward, x.repeat(1, 2), dynamic=axes)))
    assert_same(model.run(x.numpy())[0], forward(x))


def test_a_dynamic_size_added_to_a_tensor_without_axes(torch):
    run = on_cpu(with_dynamic_length(torch, lambda x: x.long().sum() + x.shape[1]))
    assert_same(run(np.ones((2, 3), "float32"))[0], torch.tensor(9))


def test_an_argument_that_is_no_tensor_is_fixed_and_takes_no_parameter(torch):
    def forward(x, factor, nothing, use_cache):
        return x if use_cache else x * factor

    x = torch.rand(3)
    program = exported(torch, forward, x, 2.0, None, use_cache=False)
    assert_same(on_cpu(from_exported_program(program))(x.numpy())[0], x * 2)
    assert torch.equal(program.module()(x, 2.0, None, use_cache=False), x * 2)


@pytest.mark.parametrize("pipeline", [tvm_norm_rule.get_pipeline, relax.get_default_pipeline])
def test_a_group_norm_with_a_dynamic_batch(torch, pipeline):
    norm, x = torch.nn.GroupNorm(3, 12).requires_grad_(False), torch.randn(5, 12, 4, 4)
    program = torch.export.export(norm, (x[:3],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    (got,) = Model(from_exported_program(program), pipeline).run(x.numpy())
    np.testing.assert_allclose(got, norm(x), atol=1e-5)


def test_a_program_that_was_traced_on_a_gpu_has_no_kernel_of_pytorchs_left(torch):
    """This PyTorch has no CUDA, so the tensors are fakes that only say where they are."""
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(1, 2, 8, 16, dtype=torch.float16, device="cuda")
    program = exported(torch, lambda x: F(torch).scaled_dot_product_attention(x, x, x), x)
    x = torch.rand(x.shape).half()
    (got,) = on_cpu(from_exported_program(program))(x.numpy())
    assert_same(got, F(torch).scaled_dot_product_attention(x, x, x))


def test_weights_are_imported_to_the_host(torch):
    class OnGpu(torch.Tensor):
        def cpu(self):
            return self.as_subclass(torch.Tensor) + 1

    layer, x = torch.nn.Linear(3, 1, bias=False).requires_grad_(False), torch.ones(1, 3)
    program = torch.export.export(layer, (x,))
    program.state_dict["weight"] = torch.zeros(1, 3).as_subclass(OnGpu)
    mod = from_exported_program(program, run_ep_decomposition=False)
    assert on_cpu(mod)(x.numpy())[0] == 3
