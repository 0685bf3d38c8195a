import itertools

import pytest
from support.live import MODES, live

from ckptfs.locks import locked

_numbers = itertools.count()


@pytest.fixture(scope="module", params=MODES)
def mount(request, tmp_path_factory):
    with live(tmp_path_factory.mktemp("mount"), *MODES[request.param]) as mounted:
        if request.param == "passthrough" and (why := mounted.catalog.get("mount")["no_passthrough"]):
            pytest.skip(f"no passthrough: {why}")
        yield mounted


@pytest.fixture
def top(mount):
    """A new directory in the shared mount."""
    path = mount.dir / f"case{next(_numbers)}x"
    path.mkdir()
    return path


@pytest.fixture
def paused(mount):
    """Nothing is published meanwhile."""
    with locked(mount.store.lock_path("publish")):
        yield
