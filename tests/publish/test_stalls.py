"""Uploads do not stop for good, and `status` says so when they are held up."""

import ast
import os
import signal
from pathlib import Path

import pytest
from support.proxy import Gate
from support.runs import weights
from support.volumes import Volume, restored

import ckptfs
import ckptfs_lifecycle
from ckptfs.catalog.state import ERROR
from ckptfs.errors import Unreachable
from ckptfs.remote.directory import DirectoryRemote
from ckptfs.repository import snapshots

PUBLISHER_DIES_ONCE = """
import os, sys
if "ckptfs_lifecycle.service.mover" in sys.orig_argv:
    from ckptfs_lifecycle.publish.publisher import Publisher
    publish = Publisher.publish
    def dying(*arguments, **options):
        if os.path.exists(os.environ["FUSE"]):
            os.unlink(os.environ["FUSE"])
            raise SystemExit
        return publish(*arguments, **options)
    Publisher.publish = dying
"""


def test_a_put_that_fails_in_a_large_commit_leaves_no_transaction_open(tmp_path, primary, monkeypatch):
    volume = Volume(tmp_path / "store", primary)
    for name in "abc":
        volume.save(name, name.encode())
    monkeypatch.setattr(snapshots, "_PART_BYTES", 1)

    def refuse(*_, **__):
        raise Unreachable("It is away.")

    with volume.writing() as writing:
        with monkeypatch.context() as patched, pytest.raises(Unreachable) as failure:
            patched.setattr(DirectoryRemote, "put", refuse)
            writing.publisher().publish(compact=True)
        writing.store.catalog.set(ERROR, str(failure.value))  # As the mover does, while it has the error.
        volume.save("d", b"d", writing)
    assert restored(primary) == volume.files


def test_no_generator_yields_inside_a_transaction():
    def offenders(path):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        managers = (
            n for n in nodes if "contextmanager" in map(ast.unparse, getattr(n, "decorator_list", ()))
        )
        resumed = {node for manager in managers for node in ast.walk(manager)}  # `with` never drops these.
        for block in (node for node in nodes if isinstance(node, ast.With) and node not in resumed):
            opens = any(
                ast.unparse(item.context_expr).endswith((".read()", ".write()")) for item in block.items
            )
            if opens and any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(block)):
                yield f"{path.name}:{block.lineno}"

    sources = [path for top in (ckptfs, ckptfs_lifecycle) for path in Path(top.__file__).parent.rglob("*.py")]
    assert len(sources) > 100 and [place for path in sources for place in offenders(path)] == []


def test_a_mover_whose_thread_dies_is_restarted_and_status_says_so(new_node, proxy, tmp_path):
    (plant := tmp_path / "plant").mkdir()
    (plant / "sitecustomize.py").write_text(PUBLISHER_DIES_ONCE)
    paths = os.pathsep.join(filter(None, [str(plant), os.environ.get("PYTHONPATH")]))
    node = new_node(proxy.url, {"PYTHONPATH": paths, "FUSE": str(tmp_path / "fuse")})
    node.mount()
    node.sync()
    gate = proxy.inject(Gate(), method="PUT", key="packs/")
    (tmp_path / "fuse").touch()
    (node / "file").write_text("saved")
    assert gate.reached.wait(20)
    assert "The mover crashed" in node.json("status")["error"]
    gate.opened.set()
    node.sync()
    assert restored(proxy.url) == {"file": b"saved"} and node.json("status")["error"] is None
    node.clear()
    assert "A thread died" in node.log
    (node.store / "ckptfs.log").unlink()


def test_every_sigterm_puts_the_newest_checkpoint_first(new_node, proxy):
    """Each job of an array on one mount may be preempted in turn."""
    node = new_node(proxy.url)
    node.mount("--term-wait", "1h")
    for step in (1, 3):
        gate = proxy.inject(Gate(), method="PUT", key="packs/")
        (node / f"model-{step}.safetensors").write_bytes(weights(step))
        assert gate.reached.wait(30)
        (node / f"model-{step + 1}.safetensors").write_bytes(weights(step + 1))
        job = f"trap 'exit 0' TERM; kill -{signal.SIGTERM:d} $PPID; while :; do sleep 0.1; done"
        node("run", node.dir, "--drain-timeout", "8s", "--", "sh", "-c", job)
        gate.opened.set()
