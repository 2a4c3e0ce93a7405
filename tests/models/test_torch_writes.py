"""What a PyTorch program writes in place, the compiled model writes too."""

import numpy as np
import pytest
import tvm
from on_cuda.test_pointers import part_of
from support.cuda import TARGET, KernelFault, Model, checked
from support.graphs import HOST
from tvm import relax

from tvm_norm_rule import FuseNorms, compat, explain_module, from_exported_program, get_pipeline
from tvm_norm_rule.writes.bindings import outermost_bindings
from tvm_norm_rule.writes.order import written_by

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::FutureWarning")]
ROWS, WIDTH = 16, 8


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def module_of(torch, forward, **buffers):
    module = type("Module", (torch.nn.Module,), {"forward": forward})()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def exported(torch, module, args, shapes=None):
    """Exporting runs no write, but it must not see the tensors that the test goes on with."""
    copies = tuple(arg.clone() if torch.is_tensor(arg) else arg for arg in args)
    return from_exported_program(torch.export.export(module, copies, dynamic_shapes=shapes))


def builds(mod):
    """Yield its `main` and its device, with our pipeline and with TVM's own."""
    yield Model(mod).function, tvm.cuda()
    yield Model(mod, relax.get_default_pipeline).function, tvm.cuda()
    yield relax.VirtualMachine(tvm.compile(mod, HOST), tvm.cpu())["main"], tvm.cpu()


def assert_same_calls(torch, module, args, main, device):
    """Call both three times. Results and arguments must agree, also those of earlier calls."""
    ours = [tvm.runtime.tensor(a.numpy(), device) if torch.is_tensor(a) else a for a in args]
    theirs = [a.clone() if torch.is_tensor(a) else a for a in args]
    pairs = [(a, b) for a, b in zip(ours, theirs) if torch.is_tensor(b)]
    for _ in range(3):
        wanted = module(*theirs)
        wanted = wanted if isinstance(wanted, tuple) else (wanted,)
        pairs += [pair for pair in zip(checked(main, *ours), wanted) if pair[1] is not None]
        for got, want in pairs:
            np.testing.assert_allclose(got.numpy(), want, rtol=1e-4, atol=1e-5)


def at_a_number(_, cache, x, position):
    cache[:, position : position + 1] = x
    return cache.sum()


def at_an_item(_, cache, x, position):
    import torch

    start = position.item()
    torch._check(start >= 0)
    torch._check(start < ROWS)
    cache[:, start : start + 1] = x
    return cache.sum()


def behind_a_size(_, cache, x, past):
    end = past.shape[0] + x.shape[1]
    cache[:, past.shape[0] : end] = x
    return cache[:, :end].sum()


def in_a_view_of_a_view(_, cache, x, position):
    cache[1][-position] = x[0]
    cache[0, 2] = 1.0
    cache[0, 3:5] += 2
    return cache[1] * 2


def through_reshapes(_, cache, x, position):
    cache.view(-1, WIDTH)[position] = x[0]
    cache.transpose(0, 1).index_copy_(0, position, x.transpose(0, 1))
    cache.index_add_(1, position.repeat(2), x.repeat(1, 2, 1))
    cache.index_fill_(1, position + 1, 2.0)


def through_parts(_, cache, x, position):
    cache.scatter_(1, position.expand(x.shape), x)
    cache.unbind(0)[0][4] = 1
    cache.split(1)[1][0, 2] = 5


def by_a_mask(_, cache, x, position):
    cache[cache > 1] = 0
    return cache


def swapped(_, cache, x, position):
    old = cache.clone()
    cache.copy_(cache.flip(1))
    position += 1
    return old, cache.clone()


def on_a_copy(_, cache, x, position):
    copy = cache.clone()
    copy[:, position] = x
    copy[:, -1] = 2
    return copy, cache.index_put((position * 0,), cache[:1], accumulate=True)


FORMS = [
    at_a_number,
    at_an_item,
    behind_a_size,
    in_a_view_of_a_view,
    through_reshapes,
    through_parts,
    by_a_mask,
    swapped,
    on_a_copy,
]


@pytest.mark.parametrize("forward", FORMS)
def test_a_write_to_an_input_in_any_pipeline(torch, forward):
    any_size = torch.export.Dim.DYNAMIC
    position, shapes = {
        at_a_number: (3, (None, None, any_size)),
        behind_a_size: (torch.ones(4), (None, None, {0: any_size})),
    }.get(forward, (torch.tensor([3]), None))
    args = (torch.randn(2, ROWS, WIDTH), torch.randn(2, 1, WIDTH), position)
    module = module_of(torch, forward)
    for main, device in builds(exported(torch, module, args, shapes)):
        assert_same_calls(torch, module, args, main, device)


def test_tvms_own_importer_still_drops_a_write(torch):
    from tvm.relax.frontend.torch import from_exported_program as stock

    module, x = (
        module_of(torch, lambda _, x: x.add_(1) * 2),
        tvm.runtime.tensor(np.ones(4, "float32")),
    )
    built = tvm.compile(stock(torch.export.export(module, (torch.ones(4),))), HOST)
    relax.VirtualMachine(built, tvm.cpu())["main"](x)
    assert (x.numpy() == 1).all()


def test_each_machine_keeps_its_own_buffers_also_if_they_start_equal(torch):
    def forward(self, x):
        self.keys[:, 1:] = self.keys[:, :-1].clone()
        self.keys[:, 0] = x
        self.values.add_(2 * x[:, None])
        return self.keys.sum(1), self.values.clone()

    def fresh():
        return module_of(torch, forward, keys=torch.zeros(2, 4, 8), values=torch.zeros(2, 4, 8))

    args = (torch.randn(2, 8),)
    mod = exported(torch, fresh(), args)
    for main, device in [*builds(mod), *builds(mod)]:
        assert_same_calls(torch, fresh(), args, main, device)


@pytest.mark.parametrize("pipeline", [get_pipeline(HOST), "default"], ids=["ours", "TVM's"])
def test_no_two_machines_of_a_saved_library_share_a_buffer_on_the_cpu(torch, tmp_path, pipeline):
    def forward(self, x):
        self.total.add_(x)
        return self.total * 1

    mod = exported(torch, module_of(torch, forward, total=torch.zeros(1)), (torch.ones(1),))
    built = tvm.compile(mod, HOST, relax_pipeline=pipeline)
    path = str(tmp_path / "model.so")
    built.export_library(path)

    def totals(library):
        main = relax.VirtualMachine(library, tvm.cpu())["main"]
        return [main(tvm.runtime.tensor(np.ones(1, "float32")))[0].numpy()[0] for _ in range(2)]

    assert totals(built) == totals(built) == [1, 2]
    loaded = tvm.runtime.load_module(path)
    assert totals(loaded) == [1, 2]
    for _ in range(20):  # the first machine is gone, and a later one may get its address
        with pytest.raises(RuntimeError, match="load the library again for each VirtualMachine"):
            totals(loaded)
    assert totals(tvm.runtime.load_module(path)) == [1, 2]


def test_vllms_add_and_norm_is_one_launch(torch):
    def forward(_, x, residual, weight):
        residual.copy_(x + residual)
        x.copy_(torch.nn.functional.rms_norm(residual, (4096,), weight))

    args = (torch.randn(3, 4096), torch.randn(3, 4096), torch.randn(4096))
    module = module_of(torch, forward)
    model = Model(exported(torch, module, args))
    assert_same_calls(torch, module, args, model.function, tvm.cuda())
    assert model.source.count("__launch_bounds__") == 2  # one kernel, declared and then defined


def test_a_cache_that_counts_its_own_length_is_written_by_the_norms_kernel(torch):
    def forward(self, q, k, v, cos):
        q, k = (torch.nn.functional.rms_norm(x, (WIDTH,)) * cos for x in (q, k))
        positions = torch.arange(1) + self.length
        self.length.add_(1)
        self.keys.index_copy_(1, positions, k)
        self.values.index_copy_(1, positions, v)
        return q, (self.keys @ self.values.mT).softmax(-1)

    def fresh():
        caches = {name: torch.zeros(2, ROWS, WIDTH) for name in ("keys", "values")}
        return module_of(torch, forward, length=torch.tensor(0), **caches)

    args = tuple(torch.randn(heads, 1, WIDTH) for heads in (4, 2, 2, 1))
    mod = exported(torch, fresh(), args)
    assert_same_calls(torch, fresh(), args, Model(mod).function, tvm.cuda())
    assert caches_written_by_each_norm(mod) == [2]


def caches_written_by_each_norm(mod):
    calls = (binding.value for binding in outermost_bindings(FuseNorms()(mod)["main"]))
    writes = (call for call in calls if written_by(call) and "norm" in call.args[0].name_hint)
    return [sum(compat.type_of(each).ndim > 1 for each in written_by(call)) for call in writes]


@pytest.mark.standin
@pytest.mark.parametrize("position", [ROWS, -1])
def test_index_copy_refuses_what_pytorch_refuses(torch, position):
    def forward(_, cache, x, position):
        cache.index_copy_(1, position, torch.nn.functional.rms_norm(x, (WIDTH,)))

    args = (torch.zeros(2, ROWS, WIDTH), torch.ones(2, 1, WIDTH), torch.tensor([position]))
    for main, device in builds(exported(torch, module_of(torch, forward), args)):
        tensors = [tvm.runtime.tensor(arg.numpy(), device) for arg in args]
        with pytest.raises((KernelFault, IndexError), match="write to `cache` is out of bounds"):
            checked(main, *tensors)
        assert not tensors[0].numpy().any()


def test_a_write_that_cannot_be_kept_names_its_tensor(torch):
    def forward(self, x):
        self.first.add_(x)
        return self.whole.sum()

    whole = torch.zeros(8)
    module = module_of(torch, forward, whole=whole, first=whole[:4])
    with pytest.raises(ValueError, match="`first` in place, which shares its memory with `whole`"):
        exported(torch, module, (torch.ones(4),))


def test_transformers_static_cache_is_kept_and_written_by_the_norms_kernel(torch):
    from transformers import GenerationConfig
    from transformers.integrations.executorch import convert_and_export_with_cache

    from models.test_decoders import example

    model = example().small_decoder("qwen3", torch.float32)
    sizes = {"batch_size": 1, "max_cache_len": ROWS}
    model.generation_config = GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=sizes
    )
    mod = from_exported_program(convert_and_export_with_cache(model))
    assert all(explain_module(mod, TARGET).values())
    assert caches_written_by_each_norm(mod) == [2, 2]
    built = Model(mod)

    text = example().random_text(4)
    got = [built.run(np.array([[int(t)]]), np.array([at]))[0][0, 0] for at, t in enumerate(text)]
    np.testing.assert_allclose(got, model(text[None], use_cache=False).logits[0], atol=1e-3)


def test_a_written_input_that_overlaps_another_is_refused(torch):
    module = module_of(torch, lambda _, x, y, z: x.add_(1).sum() + (y * z).sum())
    axes = {0: torch.export.Dim.DYNAMIC}
    mod = exported(torch, module, [torch.ones(4, 16)] * 3, (axes,) * 3)
    for main, device in builds(mod):
        room = tvm.runtime.tensor(np.ones((8, 16), "float32"), device)
        first, middle, last = (part_of(room, (4, 16), 16 * row) for row in (0, 2, 4))
        assert checked(main, first, last, last)[0].numpy() == 3 * 64
        for args in ((first, last, first), (first, middle, last), (last, first, middle)):
            with pytest.raises(ValueError, match="writes `x`, which overlaps another input"):
                checked(main, *args)
