import pytest

from tvm_norm_rule import standin
from tvm_norm_rule.workarounds.quick_parsing import quick_parsing

if not standin.has_real_gpu():
    standin.driver()


OPTIONAL = ("models", "slow")


def pytest_addoption(parser):
    for name in OPTIONAL:
        parser.addoption(f"--{name}", action="store_true", help=f"also run the tests marked {name}")


def pytest_collection_modifyitems(config, items):
    """Left out rather than skipped: with --models, a missing torch is a failure."""
    for name in (name for name in OPTIONAL if not config.getoption(f"--{name}")):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(name)])
        items[:] = [item for item in items if not item.get_closest_marker(name)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("standin") and standin.has_real_gpu():
        pytest.skip("it looks inside the stand-in driver, and there is a real one")


@pytest.fixture
def no_gpu(monkeypatch):
    from tvm_norm_rule.profile.run import machine

    monkeypatch.setattr(machine, "_gpu", lambda: machine.NoMachine("there is no NVIDIA driver"))


@pytest.fixture(scope="session", autouse=True)
def quick_tvmscript():
    with quick_parsing():
        yield


@pytest.fixture(scope="session", autouse=True)
def precompiled_headers(tmp_path_factory):
    """Reading CUDA's headers is three quarters of NVRTC's time on a kernel."""
    from tvm_norm_rule.cuda import nvrtc

    headers = ("cuda/std/type_traits", "cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h")
    includes = "".join(f"#include <{name}>\n" for name in headers)
    nvrtc._PREAMBLE = f"{includes}#pragma nv_hdrstop\n{nvrtc._PREAMBLE}"
    nvrtc._OPTIONS += ("--pch", f"--pch-dir={tmp_path_factory.mktemp('headers')}")
