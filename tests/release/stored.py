"""Unpacks what the release stored, and lists what comes back from it."""

import json
import os
import secrets
import tarfile
from pathlib import Path

from support.mounts import ckptfs, tree_of

FIXTURES = Path(__file__).parent.parent / "fixtures/format-1"


def unpack(name, top):
    """Return what the mount that wrote it showed."""
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(top)
        for member in tar:  # tarfile rounds the times, and an open file's is that of its hot file.
            os.utime(top / member.name, ns=(int(member.pax_headers["mtime"].replace(".", "")),) * 2)
    return json.loads((FIXTURES / f"{name}.json").read_text())


def load_catalog(server):
    name = f"released_{secrets.token_hex(6)}"
    server.sql(f"CREATE DATABASE {name}")
    url = f"{server.url.rpartition('/')[0]}/{name}"
    server.sql((FIXTURES / "cluster.sql").read_text(), url)
    return url


def listing(top):
    return json.loads(json.dumps(tree_of(top)))


def restored(remote, path, destination):
    ckptfs("restore", "--remote", remote, path, destination)
    return listing(destination)
