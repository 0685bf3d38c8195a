"""A command's requests that do not depend on each other are made together."""

import threading

from support.dataplane import safetensors, weights
from support.mounts import ckptfs

from ckptfs.remote import RemoteSpec
from ckptfs.repository import lease
from ckptfs.repository.repository import Repository


def test_import_attaches_in_few_round_trips_and_reads_back_no_header(proxy, tmp_path):
    (file := tmp_path / "model.safetensors").write_bytes(safetensors(w=weights(1)))
    ckptfs("import", file, "a/model.safetensors", "--remote", proxy.url, env=proxy.env)
    assert not proxy.seen("GET", "packs/")
    first, admit = threading.Barrier(5, timeout=30), proxy.admit
    proxy.requests.clear()
    proxy.admit = lambda request: (admit(request), len(proxy.requests) > first.parties or first.wait())[0]
    ckptfs("import", file, "b/model.safetensors", "--remote", proxy.url, env=proxy.env)
    assert not first.broken
    assert len(proxy.seen("GET", "ckptfs.json")) == len(proxy.seen("GET", "epochs/")) == 1


def test_no_answer_from_before_a_claim_stands_for_one_after_it(tmp_path):
    ours, theirs = (Repository.open(RemoteSpec(str(tmp_path)), create=True) for _ in range(2))
    ours.look_ahead("", writer=True)
    assert ours.newest_snapshot() is None and not ours.epochs()
    theirs.write_verbatim("snapshots/00000001-000000000001", b"late")
    lease.claim(ours, "store", 30)
    assert ours.newest_snapshot() == "snapshots/00000001-000000000001" and list(ours.epochs()) == [1]
