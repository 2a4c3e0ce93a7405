import pytest
from support.cubins import kept_on_disk

from tvm_norm_rule import standin
from tvm_norm_rule.cuda import nvrtc
from tvm_norm_rule.patching import with_attributes
from tvm_norm_rule.workarounds.quick_parsing import quick_parsing

if not standin.has_real_gpu():
    standin.driver()


OPTIONAL = ("models", "slow")


def pytest_addoption(parser):
    for name in OPTIONAL:
        parser.addoption(f"--{name}", action="store_true", help=f"also run the tests marked {name}")


def pytest_ignore_collect(collection_path, config):
    """Its cases are made of PyTorch's types, so it cannot even be imported without that."""
    return (
        collection_path.name == "test_neighbours.py" and not config.getoption("--models")
    ) or None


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
def cubins_on_disk():
    with with_attributes(nvrtc, compile_cuda=kept_on_disk(nvrtc.compile_cuda)):
        yield
