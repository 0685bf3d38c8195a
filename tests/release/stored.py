"""Unpacks what the release stored, and lists what comes back from it."""

import hashlib
import json
import os
import secrets
import tarfile
from pathlib import Path

from support.mounts import ckptfs, tree_of

FIXTURES = Path(__file__).parent.parent / "fixtures/format-1"
NEVER_CLOSED = "never closed"


def unpack(name, top, folder=FIXTURES):
    """Return what the mount that wrote it showed."""
    with tarfile.open(folder / f"{name}.tar.xz") as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(top)
        for member in tar:  # tarfile rounds the times, and an open file's is that of its hot file.
            os.utime(top / member.name, ns=(int(member.pax_headers["mtime"].replace(".", "")),) * 2)
    return json.loads((folder / f"{name}.json").read_text())


def load_catalog(server):
    name = f"released_{secrets.token_hex(6)}"
    server.sql(f"CREATE DATABASE {name}")
    url = f"{server.url.rpartition('/')[0]}/{name}"
    server.sql((FIXTURES / "cluster.sql").read_text(), url)
    return url


def listing(top):
    return json.loads(json.dumps(tree_of(top)))


def restored(remote, path, destination, *flags):
    ckptfs("restore", "--remote", remote, path, destination, *flags)
    return listing(destination)


def require_shown(node, expected):
    """Require a mount to show what the one that was killed did."""
    # A file that was never closed may be in doubt after a reboot. Either way its bytes are kept.
    places = [node / NEVER_CLOSED, *node.store.glob(f"set-aside/*/{NEVER_CLOSED}")]
    kept = {hashlib.sha256(path.read_bytes()).hexdigest() for path in places if path.exists()}
    assert kept == {expected[NEVER_CLOSED][2][0]}
    shown = listing(node.dir)
    assert shown | {NEVER_CLOSED: None} == expected | {NEVER_CLOSED: None}, (shown, expected)
