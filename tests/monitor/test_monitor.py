"""The endpoints, the textfile and the hook of a live mount, which follow config.toml."""

import json
import os
import select
import signal
import socket
import stat
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from support.metrics import get, promtool, samples, scrape
from support.mounts import eventually
from support.runs import weights
from support.s3 import free_port

from ckptfs.catalog.event_log import EventLog
from ckptfs.catalog.state import ANNOUNCED, MONITOR_ERROR
from ckptfs_lifecycle.monitor.endpoints import Endpoints
from ckptfs_lifecycle.monitor.hook import call

AWKWARD = 'a "b" $(touch c); `d`\\\né'
RECORD = "import json, os, sys; print(json.dumps(dict(os.environ)), file=open(sys.argv[1], 'a'))"


def heard(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def listening(pid):
    """The local addresses of a process's TCP listeners, as /proc shows them."""
    own = {os.path.realpath(fd).rpartition("/")[2] for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (table.read_text().splitlines()[1:] for table in Path(f"/proc/{pid}/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table)
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def test_metrics_are_off_until_asked_for_and_then_on_loopback(mount, run, tmp_path):
    port, mover, textfile = free_port(), mount.node.pids()["mover"], tmp_path / "ckptfs.prom"
    assert listening(mover) == []
    mount.node.configure(f'metrics_address = {port}\nmetrics_file = "{textfile}"')
    run.save(f"{AWKWARD}/step-7")
    run.save(os.fsdecode(b"\xff/step-8"), "seed")
    run.sync()
    eventually(lambda: scrape(port).get("checkpoints durable") == 2)
    steps = {name: value for name, value in scrape(port).items() if name.startswith("run_durable_step")}
    assert sorted(steps.values()) == [7, 8] and "$(touch c)" in "".join(steps)
    assert listening(mover) == [f"0100007F:{port:04X}"]
    assert [get(port, path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 200, 404]
    eventually(lambda: textfile.exists() and samples(textfile.read_text())["checkpoints durable"] == 2)
    assert stat.S_IMODE(textfile.stat().st_mode) == 0o644
    promtool("check", "metrics", input=textfile.read_text())
    mount.node.configure("")
    eventually(lambda: listening(mover) == [])


def test_a_taken_port_and_a_bad_textfile_are_reported_and_stop_nothing(mount, run):
    def complaint():
        return mount.catalog.get(MONITOR_ERROR) or ""

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        mount.node.configure(f'metrics_address = {port}\nmetrics_file = "{run / "ckptfs.prom"}"')
        eventually(lambda: f"port {port}" in complaint() and "inside a ckptfs mount" in complaint())
        run.save("step-1")
        run.sync()
    eventually(lambda: scrape(port).get("monitor_failing") == 1)
    assert run.states() == {"step-1": "durable"} and run.names() == ["step-1"]


def test_the_hook_hears_each_event_once_with_names_as_text(mount, run, tmp_path):
    events = tmp_path / "events"
    mount.node.configure(f"hook = {json.dumps([sys.executable, '-IS', '-c', RECORD, str(events)])}")
    eventually(lambda: mount.catalog.get(ANNOUNCED))
    eventually(lambda: not mount.catalog.get(MONITOR_ERROR))

    def of(kind):
        return [each["CKPTFS_EVENT_STEP"] for each in heard(events) if each["CKPTFS_EVENT"] == kind]

    run.write(f"{AWKWARD}/step-1.safetensors", weights(1))
    eventually(lambda: of("durable"))
    run.write("step-2.safetensors", weights(2)[:999])
    eventually(lambda: of("damaged"))
    eventually(lambda: not EventLog(mount.catalog, "hook", 1).numbers())
    os.kill(mount.node.pids()["mover"], signal.SIGKILL)
    run.write("step-3.safetensors", weights(3))
    eventually(lambda: "3" in of("durable"))
    assert of("durable") == ["1", "3"] and of("damaged") == ["2"]
    first = next(each for each in heard(events) if each["CKPTFS_EVENT"] == "durable")
    assert first["CKPTFS_EVENT_PATH"] == f"{run.name}/{AWKWARD}/step-1.safetensors"
    assert first["CKPTFS_EVENT_MOUNT"] == str(mount.dir) and int(first["CKPTFS_EVENT_SIZE"]) > 0


def test_a_stuck_hook_holds_nothing_up_and_the_next_mount_runs_it_again(new_node, tmp_path):
    node, events = new_node(), tmp_path / "events"
    stuck = f"echo $$ > {tmp_path}/pid; exec sleep 600"
    node.mount("--hook", f"sh -c '{stuck}'", "--monitor-interval", "50ms", "--hook-timeout", "10min")
    (node / "step-1.safetensors").write_bytes(weights(1))
    pid = int(eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    eventually(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
    eventually(lambda: sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2"])  # Once it has loaded.
    ignored = int(Path(f"/proc/{pid}/status").read_text().split("SigIgn:")[1].split()[0], 16)
    assert not ignored & 1 << signal.SIGTERM - 1
    (node / "step-2.safetensors").write_bytes(weights(2))
    node.umount()
    assert set(node.states().values()) == {"durable"} and not Path(f"/proc/{pid}").exists()
    node.configure(f"hook = {json.dumps([sys.executable, '-IS', '-c', RECORD, str(events)])}")
    node.mount()
    eventually(lambda: [each["CKPTFS_EVENT_STEP"] for each in heard(events)] == ["1", "2"])


def test_a_fenced_mount_is_alive_but_not_ready(new_node):
    old, port = new_node(), free_port()
    old.mount("--metrics-address", port, "--lease-time", "1s", "--monitor-interval", "50ms")
    eventually(lambda: get(port, "/readyz")[0] == 200)
    new_node().mount("--takeover")
    eventually(lambda: scrape(port).get("fenced"))
    assert get(port, "/healthz")[0] == 200
    code, reason = get(port, "/readyz")
    assert code == 503 and "taken over" in reason


def test_each_way_for_a_hook_to_fail_has_its_sentence(tmp_path):
    def outcome(*command, timeout=60):
        return call(command, os.environ, timeout, lambda: False)

    assert outcome("sh", "-c", "head -c 1000000 /dev/zero") is None
    assert outcome("sh", "-c", "echo no route >&2; exit 3") == "exited with code 3. It said: 'no route'"
    assert outcome("sleep", "600", timeout=0.05).startswith("was ended after")
    assert outcome(str(tmp_path / "absent")) == "cannot be run: No such file or directory."


def test_idle_connections_are_limited_and_metrics_wait_for_the_first_figures():
    server = Endpoints(("127.0.0.1", port := free_port()), None, lambda: None)
    with closing(server), ExitStack() as idle:
        assert get(port, "/metrics")[0] == 503
        clients = [idle.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(33)]
        dropped, _, _ = select.select(clients, [], [], 5)
        assert dropped and dropped[0].recv(1) == b""
