"""What `status` says where the volume is only read."""

import json
import os

import numpy as np
from support.mounts import ckptfs

from ckptfs.linux.locks import locked

UNKNOWN = ("backlog", "run_active", "run_at_risk", "run_waiting", "fenced", "publish_failing", "replica")


def test_a_reader_does_not_know_the_backlog_and_names_the_writer(new_node, tmp_path):
    writer, follower, replica = new_node(), new_node(), ("--remote", tmp_path / "replica")
    writer.mount(*replica)
    np.savez(writer / "step_1.npz", weights=np.arange(9))
    writer.sync()
    follower.mount("--read-only", *replica)
    with locked(writer.store / "publish.lock"):
        np.savez(writer / "step_2.npz", weights=np.arange(99))
        own = writer.json("status")
        assert own["backlog"] > 0
        for where in (("--remote", writer.remote, *replica), (follower.dir,)):
            found = json.loads(ckptfs("status", "--json", *where).stdout)
            (run,) = found["runs"]
            assert (found["backlog"], found["backlog_eta"], found["writing"]) == (None, None, None)
            assert (run["step"], run["active"], run["at_risk"], run["waiting"]) == (1, None, None, None)
            assert found["writer"]["host"] == os.uname().nodename and not found["writer"]["released"]
            assert (found["hot"] is None) == (where[0] == "--remote")
            text = ckptfs("status", "--check", *where).stdout
            assert "Not yet durable  not known" in text and f"{os.uname().nodename} (last seen" in text
            assert "idle" not in text and "not yet copied" not in text
            samples = ckptfs("status", "--prometheus", *where).stdout
            assert not [name for name in UNKNOWN if f"\nckptfs_{name}" in samples]
            assert 'state="local"' not in samples and "\nckptfs_run_durable_step" in samples
    writer.umount()
    assert "released the lease" in follower("status").stdout
    assert writer.json("status")["backlog"] == 0
    writer.mount("--read-only")  # It has written before, and now only follows.
    assert writer.json("status")["backlog"] is None
    writer.remote.rename(tmp_path / "gone")
    assert follower.json("status")["writer"] is None
