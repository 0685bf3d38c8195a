import os

import pytest
from hypothesis import HealthCheck, settings
from support.postgres import postgres_server
from support.proxy import fault_proxy
from support.s3 import find_tool, forget_own_settings, s3_server

pytest_plugins = [
    "support.strict",
    "support.bad_disk",
    "support.disk_space",
    "support.mounts",
    "support.old_sqlite",
    "support.clouds",
    "support.other_s3",
]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


LONGEST = (
    "cluster/test_failures.py",
    "cluster/test_workloads.py",
    "publish/test_publishing.py",
    "release/test_offered.py",
    "service/test_run.py",
    "store/test_bad_disk.py",
    "store/test_only_copy.py",
    "sweeps/test_chaos.py",
    "sweeps/test_kill_sweep.py",
    "sweeps/test_stress.py",
)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    """Leave out the slow tests, and start the longest files first, so that the workers end together."""

    def is_slow(item):
        marks = item.iter_markers("slow")
        return any("on" not in mark.kwargs or mark.kwargs["on"] in item.name for mark in marks)

    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]
    items.sort(key=lambda item: not str(item.path).endswith(LONGEST))


def pytest_configure():
    forget_own_settings()
    if os.environ.get("CI", "").lower() in ("true", "1"):
        if not find_tool("minio"):
            raise pytest.UsageError("CI needs MinIO on PATH or in .tools/bin. Run scripts/setup --dev.")
        if not os.access("/dev/fuse", os.R_OK | os.W_OK):
            raise pytest.UsageError("CI needs /dev/fuse. Give the container that device.")


@pytest.fixture(scope="session")
def s3_service(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture
def catalog_url(postgres):
    return postgres.catalog()


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def new_catalog(request):
    """Runs a test on both databases. It makes the `catalog` setting of a new store: a URL, or None."""
    return request.getfixturevalue("postgres").catalog if request.param == "postgres" else lambda: None


@pytest.fixture
def primary(tmp_path):
    return tmp_path / "primary"


@pytest.fixture
def replica(tmp_path):
    return tmp_path / "replica"


@pytest.fixture
def s3(s3_service, monkeypatch):
    """A new bucket. Its `env` is also this process's, for the length of the test."""
    with s3_service.bucket() as bucket:
        for name, value in bucket.env.items():
            monkeypatch.setenv(name, value)
        yield bucket


@pytest.fixture
def proxy(s3, monkeypatch):
    """A fault proxy in front of `s3`. This process's environment then points at the proxy."""
    with fault_proxy(s3) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running
