"""ls, show and latest."""

import json
import subprocess

import pytest
from support.mounts import ckptfs
from support.runs import weights

SIZE = 2 * len(weights(0))

pytestmark = pytest.mark.slow(on="postgres")


@pytest.fixture(params=["mount", "remote"])
def ask(request, run):
    """Runs a command on the mount's store, or with nothing but the remote."""
    for step in (9, 10):
        run.save(f"step_{step}")
    run.save("step_11", torn=True)
    run.write("train.log", b"loss 0.5\n")
    run.sync()
    place = ("--store", run.node.store) if request.param == "mount" else ("--remote", run.node.remote)
    return lambda *arguments, **options: ckptfs(*arguments, *place, "--settle-time", "0s", **options)


def test_tables_and_json(run, ask):
    listed = json.loads(ask("ls", run.name, "--json").stdout)
    assert [(c["path"], c["run"], c["step"], c["size"], c["state"]) for c in listed] == [
        (f"{run.name}/step_9", run.name, 9, SIZE, "durable"),
        (f"{run.name}/step_10", run.name, 10, SIZE, "durable"),
        (f"{run.name}/step_11", run.name, 11, SIZE // 2 + 999, "damaged"),
    ]
    header, *rows = ask("ls", run.name).stdout.splitlines()
    assert header.split() == ["PATH", "STEP", "SIZE", "SAVED", "STATE", "NOTES"]
    assert [row[header.index("STATE") :].split()[0] for row in rows] == ["durable", "durable", "damaged"]
    assert "optimizer.safetensors" in rows[2]

    assert ask("latest", run.name).stdout == f"{run.name}/step_10\n"
    assert json.loads(ask("latest", run.name, "--json").stdout) == listed[1]

    shown = json.loads(ask("show", f"{run.name}/step_10", "--json").stdout)
    assert [(f["path"], f["size"], f["durable"]) for f in shown.pop("files")] == [
        ("model.safetensors", SIZE // 2, True),
        ("optimizer.safetensors", SIZE // 2, True),
    ]
    assert shown == listed[1]
    table = [line.split() for line in ask("show", f"{run.name}/step_10").stdout.splitlines()]
    assert ["step", "10"] in table and table[-1][0] == "optimizer.safetensors"


def test_a_path_in_the_mount_is_enough_and_latest_answers_in_kind(run):
    run.save("step_1")
    run.sync()
    assert ckptfs("latest", run.dir).stdout == f"{run / 'step_1'}\n"


def test_nothing_to_report(run):
    run.write("train.log", b"loss 0.5\n")
    assert run.node.json("ls", run.dir) == []
    assert "no good checkpoint" in run.node("latest", run.dir, code=1).stderr
    assert "is not a checkpoint" in run.node("show", run / "train.log", code=2).stderr
    assert "There is no" in run.node("ls", run / "absent", code=2).stderr


def test_sha256sum_reads_what_show_prints(run):
    run.save("step_1")
    run.write("step_1/odd\\name\n.txt", b"text")
    run.write("step_1/empty", b"")
    run.sync()
    sums = run.node("show", "--sha256", run / "step_1").stdout

    def check():
        return subprocess.run(
            ["sha256sum", "-c"], input=sums, cwd=run / "step_1", text=True, capture_output=True
        )

    assert check().returncode == 0 and check().stdout.count(": OK") == 4
    run.write("step_1/model.safetensors", weights("other"))
    assert "model.safetensors: FAILED" in check().stdout
