"""The profiler counts the launches that a built model makes."""

import numpy as np
import pytest
from support.cuda import Model
from support.norms import relax_module
from tvm import relax
from tvm.relax import op

from tvm_norm_rule.profile import profile_model


@pytest.mark.standin
@pytest.mark.parametrize("length", ["n", 5])
def test_a_reshape_counts_as_a_launch_just_if_it_is_one(length, no_gpu):
    def build(past, new):
        """As transformers repeats the keys of a growing cache."""
        keys = relax.BlockBuilder.current().emit(op.concat([past, new], 2))
        tokens = relax.get_shape_of(keys)[2]
        repeated = op.broadcast_to(op.expand_dims(keys, 2), [1, 3, 3, tokens, 64])
        return op.astype(op.reshape(repeated, [1, 9, tokens, 64]), "float16")

    mod = relax_module(build, past=((1, 3, length, 64), "float32"), new=((1, 3, 1, 64), "float32"))
    model = Model(mod)
    model.run(np.ones((1, 3, 5, 64), "float32"), np.ones((1, 3, 1, 64), "float32"))
    profile = profile_model(mod, sizes={"n": 5})
    assert sum(kernel.count * kernel.launches for kernel in profile.kernels) == model.launches


def test_a_model_of_only_a_cumsum_has_a_kernel(no_gpu):
    mod = relax_module(lambda x: op.cumsum(x, -1), x=((2, 600), "float32"))
    (kernel,) = profile_model(mod).kernels
    assert "cumsum" in kernel.name


@pytest.mark.slow
@pytest.mark.standin
def test_a_cumsum_is_counted_and_run_as_a_build_has_it():
    """It launches in loops on the host, and races unless it is repaired."""
    mod = relax_module(lambda x: op.cumsum(x + x, -1), x=((2, 600), "float32"))
    model = Model(mod)
    model.run(np.ones((2, 600), "float32"))
    _, kernel = profile_model(mod).kernels
    assert (kernel.launches, kernel.variants[0].error) == (model.launches - 1, None)
