"""SeaweedFS and Garage on loopback. `scripts/setup --all` installs them."""

import json
import secrets
import subprocess
from contextlib import contextmanager, suppress

import pytest

from support.clouds import serving, use
from support.mounts import eventually
from support.s3 import REGION, Server, find_tool, free_port

ACCESS_KEY, SECRET_KEY = f"GK{secrets.token_hex(12)}", secrets.token_hex(32)


def _tool(name):
    return find_tool(name) or pytest.skip(f"needs {name}, which `scripts/setup --all` installs")


def _server(endpoint):
    return Server(endpoint, ACCESS_KEY, SECRET_KEY, is_minio=False, pid=0)


@contextmanager
def _bucket(server):
    """SeaweedFS fails the first writes to a new bucket, while it makes volumes for it."""

    def stores():
        with suppress(server.client.exceptions.ClientError):
            bucket.write("ready", b"1")
            bucket.delete("ready")
            return True
        return False

    with server.bucket() as bucket:
        eventually(stores, 120)
        yield bucket


@contextmanager
def seaweedfs_server(directory):
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (config := directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    command = [_tool("weed"), "server", "-ip=127.0.0.1", f"-dir={directory}", "-s3", f"-s3.config={config}"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=1000"]
    command += [f"-{part}.localSocket={directory}/{part}" for part in ("filer", "s3")]
    command += ["-master.volumeSizeLimitMB=64", *(f"-{name}={port}" for name, port in ports.items())]
    with serving(command, ports["s3.port"], directory / "server.log") as endpoint:
        yield _server(endpoint)


@contextmanager
def garage_server(directory):
    port, rpc = free_port(), f"127.0.0.1:{free_port()}"
    (config := directory / "garage.toml").write_text(
        f'metadata_dir = "{directory}/meta"\ndata_dir = "{directory}/data"\nreplication_factor = 1\n'
        f'rpc_bind_addr = "{rpc}"\nrpc_public_addr = "{rpc}"\nrpc_secret = "{secrets.token_hex(32)}"\n'
        f'[s3_api]\ns3_region = "{REGION}"\napi_bind_addr = "127.0.0.1:{port}"\n'
    )
    garage = [_tool("garage"), "-c", config]

    def run(words):
        return subprocess.check_output([*garage, *words.split()], text=True, timeout=60)

    with serving([*garage, "server"], port, directory / "server.log") as endpoint:
        run(f"layout assign -z here -c 1G {run('node id -q')[:16]}")
        run("layout apply --version 1")
        run(f"key import --yes {ACCESS_KEY} {SECRET_KEY}")
        run(f"key allow --create-bucket {ACCESS_KEY}")
        yield _server(endpoint)


@pytest.fixture(scope="session")
def seaweedfs_service(tmp_path_factory):
    with seaweedfs_server(tmp_path_factory.mktemp("weed")) as server:
        yield server


@pytest.fixture(scope="session")
def garage_service(tmp_path_factory):
    with garage_server(tmp_path_factory.mktemp("garage")) as server:
        yield server


@pytest.fixture
def seaweedfs(seaweedfs_service, monkeypatch):
    with _bucket(seaweedfs_service) as bucket:
        yield use(bucket, monkeypatch)


@pytest.fixture
def garage(garage_service, monkeypatch):
    with _bucket(garage_service) as bucket:
        yield use(bucket, monkeypatch)
