"""Control characters in names never reach a terminal or a log."""

import json
import os
import pty
import re
import subprocess
import sys
import tty
from contextlib import suppress
from pathlib import Path

import numpy as np
from support.mounts import CKPTFS

from ckptfs.repository.keys import epoch_key

NAME, SHOWN = "a\x1b[2J\rb", rb"a\x1b[2J\rb"


def at_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    with subprocess.Popen([CKPTFS, *map(str, arguments)], stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
    assert b"\x1b" not in shown and b"\r" not in shown, shown
    return shown


def test_latest_is_escaped_at_a_terminal_and_raw_in_a_pipe(node):
    (node / NAME).mkdir()
    np.savez(node / NAME / "step_1.npz", weights=np.arange(9))
    assert at_a_terminal("latest", node.dir) == bytes(node.dir) + b"/" + SHOWN + b"/step_1.npz\n"
    piped = subprocess.check_output([CKPTFS, "latest", node.dir], timeout=60)
    assert piped == bytes(node / NAME / "step_1.npz") + b"\n"
    assert SHOWN in at_a_terminal("latest", node.dir, NAME)


def test_heal_escapes_the_name_of_a_file_in_a_checkpoint(node):
    (saved := node / "run/checkpoint-2").mkdir(parents=True)
    (saved / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": NAME}}))
    np.savez(saved / "weights.npz", weights=np.arange(9))
    np.savez(saved / f"{NAME}.npz", weights=np.arange(9))
    os.truncate(saved / f"{NAME}.npz", 100)
    assert SHOWN in at_a_terminal("heal", node.dir, "--settle-time", "0")


def test_the_host_in_a_lease_is_escaped(node):
    node.umount()
    lease = node.remote / epoch_key(1)
    lease.write_text(json.dumps(json.loads(lease.read_text()) | {"host": NAME, "released": False}))
    assert SHOWN in at_a_terminal("gc", "--remote", node.remote)


LOGS = """
import logging, sys
from ckptfs_lifecycle.service.logs import start_log
start_log("mover", "text")
logging.error("%s is lost", sys.argv[1] + "\\nforged")
logging.error("It failed", exc_info=ValueError(sys.argv[1]))
"""


def test_the_log_escapes_messages_and_tracebacks():
    logged = subprocess.run([sys.executable, "-P", "-c", LOGS, NAME], capture_output=True, timeout=60).stderr
    assert SHOWN + rb"\nforged is lost" in logged and b"\nValueError: " + SHOWN in logged


def test_commands_print_only_through_the_module_that_escapes():
    sources = (Path(__file__).parents[2] / "cli/ckptfs_cli").glob("*.py")
    printing = re.compile(r"click\.s?echo|\bprint\(|std(out|err)\.write")
    assert [path.name for path in sources if printing.search(path.read_text())] == ["output.py"]
