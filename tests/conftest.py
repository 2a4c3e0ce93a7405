def pytest_addoption(parser):
    parser.addoption("--models", action="store_true", help="also run the tests marked `models`")


def pytest_collection_modifyitems(config, items):
    """Left out rather than skipped: with --models, a missing torch is a failure."""
    if not config.getoption("--models"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("models")])
        items[:] = [item for item in items if not item.get_closest_marker("models")]
