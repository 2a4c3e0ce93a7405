"""Seeded samples of PyTorch's and ONNX's own tests. A case is right or refused, and never wrong.

CONFORMANCE=all runs every operator and every node test.
"""

import os
import random
from collections import Counter

import pytest
from support import onnx_cases

pytestmark = pytest.mark.filterwarnings("ignore")
RUNS_ALL = os.environ.get("CONFORMANCE") == "all"


def some(items, count, rng):
    return items if RUNS_ALL else rng.sample(items, count)


def check(verdicts, least_share_right):
    counts = Counter(verdict.partition(":")[0] for verdict in verdicts.values())
    print(dict(counts))
    assert not {case: v for case, v in verdicts.items() if v.startswith("WRONG")}
    assert counts["right"] >= least_share_right * (counts["right"] + counts["refused"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("form", onnx_cases.FORMS)
def test_onnxs_node_tests(form):
    names = some(sorted(onnx_cases.cases()), 150, random.Random(form))
    check({name: onnx_cases.verdict(name, form) for name in names}, least_share_right=0.3)


@pytest.mark.models
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_pytorchs_operator_samples(dtype):
    import torch
    from support import torch_samples

    rng, dtype, verdicts = random.Random(dtype), getattr(torch, dtype), {}
    operators = [each for each in torch_samples.OPERATORS if dtype in each.supported_dtypes("cpu")]
    for operator in some(operators, 60, rng):
        torch.manual_seed(0)
        if samples := list(operator.sample_inputs("cpu", dtype)):
            sample = rng.choice(samples)
            verdicts[operator.full_name] = torch_samples.verdict(operator, sample, dtype)
    check(verdicts, least_share_right=0.5)
