import pytest
from support.dataplane import Node, directory


@pytest.fixture
def make_node(tmp_path, new_catalog):
    nodes = []

    def make(remote):
        nodes.append(Node(tmp_path / f"store-{len(nodes)}", remote, new_catalog()))
        return nodes[-1]

    yield make
    for node in nodes:
        node.close()


@pytest.fixture
def node(make_node, tmp_path):
    return make_node(directory(tmp_path / "remote"))
