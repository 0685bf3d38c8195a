import itertools

import pytest
from support.live import MODES, live

from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import MOUNT

_numbers = itertools.count()


@pytest.fixture(scope="module", params=[*MODES, "postgres"])
def mount(request, tmp_path_factory):
    flags = MODES.get(request.param, ())
    if request.param == "postgres":
        flags = ("--catalog", request.getfixturevalue("postgres").catalog())
    with live(tmp_path_factory.mktemp("mount"), *flags) as mounted:
        if request.param == "passthrough" and (why := mounted.catalog.get(MOUNT)["no_passthrough"]):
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
    with mount.catalog.lock(Lock.PUBLISH):
        yield
