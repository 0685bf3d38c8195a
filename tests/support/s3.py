"""An S3 server on loopback: MinIO, or moto where there is no MinIO.

with s3_server(directory) as server, server.bucket() as bucket:
    subprocess.run([..., "--remote", bucket.url], env=os.environ | bucket.env)
"""

import os
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from importlib import import_module
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / ".tools" / "bin"
REGION = "us-east-1"


def find_tool(name):
    return shutil.which(name) or shutil.which(name, path=TOOLS)


def forget_own_settings():
    """Nothing of the developer's own may steer a test, least of all to a real bucket."""
    own = ("AWS_", "AZURE_", "CKPTFS_", "GOOGLE_", "PG", "STORAGE_EMULATOR_HOST")
    for name in [name for name in os.environ if name.startswith(own)]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
        BOTO_CONFIG=os.devnull,
        CLOUDSDK_CONFIG=os.devnull,
        NO_GCE_CHECK="true",
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Server:
    endpoint: str
    access_key: str
    secret_key: str
    is_minio: bool
    pid: int
    certificate: Path | None = None

    @property
    def env(self):
        return {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        } | ({"AWS_CA_BUNDLE": str(self.certificate)} if self.certificate else {})

    @cached_property
    def client(self):
        import boto3

        session = boto3.Session(self.access_key, self.secret_key, region_name=REGION)
        return session.client("s3", endpoint_url=self.endpoint, verify=self.env.get("AWS_CA_BUNDLE"))

    @contextmanager
    def bucket(self, prefix="volume"):
        """A new bucket, emptied afterwards."""
        bucket = Bucket(self, f"test-{secrets.token_hex(6)}", prefix)
        self.client.create_bucket(Bucket=bucket.name)
        try:
            yield bucket
        finally:
            bucket.empty()


class Bucket:
    def __init__(self, server, name, prefix):
        self.server = server
        self.name = name
        self.prefix = prefix
        self.url = f"s3://{name}/{prefix}"
        self.endpoint = server.endpoint
        self.env = server.env
        self.client = server.client

    def objects(self):
        """Each object's size by its key, relative to `url`."""
        start = f"{self.prefix}/"
        return {item["Key"].removeprefix(start): item["Size"] for page in self._pages(start) for item in page}

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=f"{self.prefix}/{key}")["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=self.name, Key=f"{self.prefix}/{key}", Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=f"{self.prefix}/{key}")

    def empty(self):
        with suppress(self.client.exceptions.NoSuchBucket):
            for page in self._pages(""):
                for item in page:
                    self.client.delete_object(Bucket=self.name, Key=item["Key"])

    def _pages(self, prefix):
        for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix):
            yield page.get("Contents", [])


@contextmanager
def s3_server(directory, tls=False, launcher=()):
    """`tls` needs MinIO and openssl. `launcher` is a command that becomes the server's."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    certificate = _certify(directory / "certs") if tls else None
    minio, port = find_tool("minio"), free_port()
    access_key, secret_key = f"key{secrets.token_hex(6)}", secrets.token_hex(16)
    if minio:
        command = [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        command += ["--certs-dir", directory / "certs", directory / "data"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    env = os.environ | {
        "MINIO_ROOT_USER": access_key,
        "MINIO_ROOT_PASSWORD": secret_key,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    log, command = directory / "server.log", [*launcher, *command]
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while not _answers(port, "/minio/health/cluster" if minio else "/", certificate):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The S3 server did not start:\n{log.read_text()}")
            time.sleep(0.05)
        endpoint = f"http{'s' * tls}://127.0.0.1:{port}"
        yield Server(endpoint, access_key, secret_key, bool(minio), process.pid, certificate)
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(directory / "data", ignore_errors=True)


def _certify(directory):
    """Make MinIO's certificate, and return a bundle that has it among the usual ones."""
    directory.mkdir()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = "-addext subjectAltName=IP:127.0.0.1 -out public.crt -keyout private.key"
    subprocess.run(f"{command} {options}".split(), cwd=directory, check=True, capture_output=True)
    usual = Path(import_module("botocore.httpsession").get_cert_path(True)).read_bytes()
    (bundle := directory.parent / "bundle.pem").write_bytes(usual + (directory / "public.crt").read_bytes())
    return bundle


def _answers(port, path, certificate):
    if certificate:
        context = ssl.create_default_context(cafile=certificate)
        connection = HTTPSConnection("127.0.0.1", port, timeout=5, context=context)
    else:
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
