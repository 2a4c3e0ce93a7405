"""The host machine has to catch the faults that a GPU would punish, or its passes mean nothing."""

import re

import pytest
from support.cuda import Kernel, KernelFault, scheduled
from support.norms import Spec


def run_edited(spec, pattern, replacement):
    def edit(source):
        edited, count = re.subn(pattern, replacement, source)
        assert count, "the edit found nothing to change"
        return edited

    inputs = spec.random_inputs()
    kernel = Kernel(scheduled(spec.func()), edit=edit)
    kernel.run_on_host(*inputs.values(), *spec.empty_outputs(inputs))


def test_a_dropped_barrier_is_caught():
    with pytest.raises(KernelFault, match="race"):
        run_edited(Spec(("n", 4096)), r"__syncthreads\(\);", "")


def test_a_column_guard_that_is_off_by_one_is_caught():
    with pytest.raises(KernelFault, match="out of bounds"):
        run_edited(Spec(("n", 2880)), r"(threadIdx\.x\)) < 72", r"\1 <= 72")


def test_a_row_guard_that_is_off_by_one_is_caught():
    with pytest.raises(KernelFault, match="out of bounds"):
        run_edited(Spec(("n", 128)), r" < n\)", " <= n)")


def test_a_misaligned_vector_is_caught():
    with pytest.raises(KernelFault, match="misaligned"):
        run_edited(Spec(("n", 4096)), r"\(uint4\*\)\((x\w*) \+ \(", r"(uint4*)(\1 + 1 + (")


def test_a_barrier_that_some_threads_skip_is_caught():
    with pytest.raises(KernelFault, match="only some threads"):
        run_edited(
            Spec(("n", 4096)),
            r"__syncthreads\(\);",
            "if (threadIdx.x > 31) return; __syncthreads();",
        )
