"""Fixtures that give the CUDA back end a device: the host's stand-in, or a GPU if there is one."""

import os
import sys

import pytest
from accel.host_cupy import HostCupy

from ckptfs_accel import AccelError, open_backend


@pytest.fixture(scope="module", params=["host", pytest.param("device", marks=pytest.mark.gpu)])
def opened(request):
    if request.param == "host":
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "cupy", cupy := HostCupy(checked=True))
            return open_backend("cuda", memory=64 << 20), cupy.misuses
    wanted = os.environ.get("CKPTFS_TEST_GPU")
    try:
        return open_backend("cuda", int(wanted or 0)), []
    except AccelError as error:
        (pytest.fail if wanted else pytest.skip)(str(error))


@pytest.fixture
def gpu(opened):
    """A back end that must not fall back, since the CPU would pass any test."""
    backend, misuses = opened
    yield backend
    assert (misuses, backend.name) == ([], "cuda")


@pytest.fixture
def install(monkeypatch):
    """Puts a stand-in in CuPy's place."""
    made = []

    def install(**options):
        made.append(HostCupy(**options))
        monkeypatch.setitem(sys.modules, "cupy", made[-1])
        return made[-1]

    yield install
    assert [misuse for cupy in made for misuse in cupy.misuses] == []
