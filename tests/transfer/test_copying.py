"""import and restore, which need no FUSE."""

import json
import os
import pty
import random
import subprocess

import pytest
from support.mounts import CKPTFS, ckptfs, tree_of


@pytest.fixture
def source(tmp_path):
    top = tmp_path / "source"
    (top / "run" / "empty").mkdir(parents=True)
    (top / "run" / "weights.dat").write_bytes(random.Random(0).randbytes(3 << 20))
    (top / "run" / "nothing").touch(0o600)
    (top / os.fsdecode(b"caf\xe9 \n")).write_text("odd name")
    os.link(top / "run" / "weights.dat", top / "hard")
    (top / "link").symlink_to("run/weights.dat")
    (top / "outward").symlink_to("/etc")
    os.mkfifo(top / "pipe")
    with open(top / "sparse", "wb") as file:
        file.seek(50 << 20)
        file.write(b"end")
    os.utime(top / "run", ns=(5, 1_234_567_890_123_456_789))
    (top / "run").chmod(0o555)
    return top


def test_a_round_trip_through_the_remote_alone(source, s3, tmp_path):
    result = json.loads(ckptfs("import", source, "a/b", "--remote", s3.url, "--json").stdout)
    assert (result["files"], result["savings"]["raw"]) == (4, result["size"])
    ckptfs("restore", "a/b", tmp_path / "out", "--remote", s3.url)
    assert tree_of(tmp_path / "out") == tree_of(source)
    assert (tmp_path / "out" / "sparse").stat().st_blocks < 10_000
    ckptfs("restore", "a/b/hard", tmp_path / "one", "--remote", s3.url)
    assert (tmp_path / "one").read_bytes() == (source / "hard").read_bytes()


def test_beside_a_mount(source, node, tmp_path):
    (node / "source").mkdir()
    (node / "source" / "sparse").write_text("replaced")
    assert "saved" in node("import", source).stdout
    assert tree_of(node / "source") == tree_of(source)
    (node / "source" / "fresh").write_text("not yet durable")
    (tmp_path / "out").mkdir()
    ckptfs("restore", node / "source", tmp_path / "out")
    assert tree_of(tmp_path / "out") == tree_of(node / "source")


def test_nothing_is_overwritten_or_left_half_done(source, tmp_path):
    remote = ("--remote", tmp_path / "remote")
    assert "does not exist" in ckptfs("import", tmp_path / "absent", *remote, code=2).stderr
    assert not (tmp_path / "remote").exists()
    ckptfs("import", source, ".", *remote)
    assert "in the way" in ckptfs("import", source / "run", "hard", *remote, code=2).stderr
    assert "leads out" in ckptfs("restore", "../x", tmp_path / "out", *remote, code=2).stderr
    assert "already exists" in ckptfs("restore", ".", source, *remote, code=2).stderr
    for pack in (tmp_path / "remote" / "packs").iterdir():
        pack.write_bytes(bytes(pack.stat().st_size))
    assert "could not be fetched" in ckptfs("restore", ".", tmp_path / "out", *remote, code=1).stderr
    assert sorted(os.listdir(tmp_path)) == ["remote", "source"]


def test_a_terminal_gets_a_progress_bar(source, tmp_path):
    ours, theirs = pty.openpty()
    command = [CKPTFS, "import", source, "--remote", tmp_path / "remote"]
    subprocess.run(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True, timeout=100)
    assert b"Importing" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert "Importing" not in ckptfs(*command[1:]).stderr
