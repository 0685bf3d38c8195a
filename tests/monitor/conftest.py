import pytest
from support.live import live
from support.runs import Run


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    flags = "--settle-time", "0", "--monitor-interval", "50ms"
    with live(tmp_path_factory.mktemp("monitoring"), *flags) as mounted:
        yield mounted


@pytest.fixture
def run(mount, tmp_path):
    """A directory of its own on a mount that the tests share."""
    with Run(mount.node, tmp_path.name) as made:
        yield made
    mount.node.configure("")
    mount.sync()
