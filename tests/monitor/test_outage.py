"""A real training run with an S3 outage in the middle."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.metrics import get, promtool, samples, scrape
from support.mounts import CKPTFS, eventually
from support.s3 import free_port

TRAIN = Path(__file__).parents[2] / "examples" / "train.py"
RPO = 4


def test_an_outage_shows_everywhere_and_then_passes(new_node, proxy, tmp_path):
    node, port, events = new_node(proxy.url, proxy.env), free_port(), tmp_path / "events"
    hook = ["sh", "-c", f'echo "$CKPTFS_EVENT $CKPTFS_EVENT_PATH" >> {events}']
    node.configure(
        f'rpo = {RPO}\nmetrics_address = {port}\nmetrics_file = "{tmp_path}/ckptfs.prom"\n'
        f'monitor_interval = "200ms"\nlog_format = "json"\nhook = {json.dumps(hook)}\n'
    )
    command = [CKPTFS, "run", node.dir, "--store", node.store, "--remote", node.remote, "--"]
    job = subprocess.Popen(
        [*command, sys.executable, TRAIN, node / "run", "100000"], env=os.environ | node.env
    )

    def report(*flags):
        node("report", "run", "--output", tmp_path / "report.html", *flags)
        return (tmp_path / "report.html").read_text()

    def is_well_after(step):
        found = scrape(port)
        return found.get("run_durable_step run", 0) > step and found["ok"] and found["run_active run"]

    try:
        eventually(lambda: is_well_after(0), 90)
        with proxy.outage():
            eventually(lambda: (s := scrape(port))["run_waiting_checkpoints run"] > 1 and not s["ok"], 90)
            text, found = get(port, "/metrics")[1], node.json("status", "--check", code=1)
            (run,), (problem,), during = found["runs"], found["problems"], samples(text)
            assert problem["kind"] == "rpo" and problem["path"] == f"run/step_{run['step']}.npz"
            assert run["at_risk"] > RPO and found["backlog"] >= 2 * run["size"]
            assert during["objective_met rpo"] == during["run_rpo_met run"] == 0
            assert during["run_at_risk_seconds run"] > during["objective_seconds rpo"] == RPO
            assert during["run_durable_step run"] == run["step"]
            assert get(port, "/healthz")[0] == get(port, "/readyz")[0] == 200  # Saves go on.
            assert "RPO missed" in report()
        eventually(lambda: is_well_after(run["step"] + 200), 90)
    finally:
        job.terminate()
        code = job.wait(120)
    assert code == 143

    node("heal")  # The signal may have come in the middle of a save.
    (after,) = node.json("status", "--check", "--rpo", "1ms")["runs"]  # A finished run raises no alarm.
    assert not after["active"] and after["step"] > run["step"] + 200
    assert "RPO missed" in report() and "RPO missed" not in report("--rpo", "1h")
    assert f"objective_missed {run['path']}\n" in events.read_text()
    assert f"durable {after['path']}\n" in events.read_text()
    assert "objective_missed" in [json.loads(line).get("event") for line in node.log.splitlines()]
    last = (tmp_path / "ckptfs.prom").read_text()
    assert (samples(last)["mounted"], samples(last)["ok"]) == (0, 1)
    for exposition in (text, last):
        promtool("check", "metrics", input=exposition)
