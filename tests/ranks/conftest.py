import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all these tests, so that they share its processes."""
    for item in items:
        if item.path.parent.name == "ranks":
            item.add_marker(pytest.mark.xdist_group("ranks"))
