import os

import pytest
from support.mounts import Node
from support.runs import Run


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory, new_catalog):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")
    top = tmp_path_factory.mktemp("healing")
    node = Node(top / "mnt", top / "store", top / "remote")
    node.configure(
        'settle_time = "0s"\nsha256 = true\n'
        "[[layout]]\nname = \"mine\"\npattern = 'save-(?P<step>\\d+)'\n"
        'required = ["shard-*.dat"]\nmarker = "COMMIT"\n'
    )
    node.mount(*(("--catalog", url) if (url := new_catalog()) else ()))
    yield node
    node.clear()
    assert "Traceback" not in node.log, node.log


@pytest.fixture
def run(shared_node, tmp_path):
    """A directory of its own on a mount that the tests share."""
    with Run(shared_node, tmp_path.name) as made:
        yield made
