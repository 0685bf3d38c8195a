import os
from contextlib import ExitStack

import pytest
from support.cluster import Cluster


@pytest.fixture(autouse=True, scope="module")
def _fuse():
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")


@pytest.fixture
def new_cluster(tmp_path, postgres):
    """Makes clusters, with no wait before healing."""
    with ExitStack() as stack:

        def make(remote=None, env=None, *, name="cluster", catalog=None, **settings):
            settings = {"settle_time": "0s"} | settings
            cluster = Cluster(tmp_path / name, catalog or postgres.catalog(), remote, env, **settings)
            return stack.enter_context(cluster)

        yield make
