"""The suite fails on warnings, on threads that die and on tracebacks, wherever they are."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from support.live import need_fuse

REASONS = {
    "test_a_warning": "DeprecationWarning: planted",
    "test_a_thread_that_dies": "PytestUnhandledThreadExceptionWarning",
    "test_a_logged_traceback": "A traceback was logged",
    "test_a_traceback_in_the_log_of_a_store": "There is a traceback in",
    "test_a_warning_in_a_command": "PendingDeprecationWarning: planted",
    "test_a_thread_that_dies_in_a_mount_whose_store_is_then_lost": "A thread died",
    "test_a_traceback_that_a_mount_prints_with_no_fixture_to_look": "There is a traceback in",
    "test_a_fault_other_than_the_one_declared": "A traceback was logged",
}


def test_each_planted_fault_fails_its_own_test_and_no_other(tmp_path):
    need_fuse()
    command = [sys.executable, "-P", "-m", "pytest", Path(__file__).with_name("planted.py"), "--tb=line"]
    command += ["-p", "no:cacheprovider", f"--basetemp={tmp_path}/tmp", f"--junitxml={tmp_path}/results.xml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250)
    cases = list(ElementTree.parse(tmp_path / "results.xml").iter("testcase"))
    failed = {case.get("name"): outcome.get("message") for case in cases for outcome in case}
    assert len(cases) == len(REASONS) + 2 and failed.keys() == REASONS.keys(), done.stdout
    for name, reason in REASONS.items():
        assert reason in failed[name] and "planted" in failed[name]
    kept = {top.name[:-1]: any(top.iterdir()) for top in tmp_path.glob("tmp/test_*0")}
    assert set(kept.values()) == {True, False}
    for name, has_files in kept.items():  # pytest shortens the names.
        assert has_files == any(test.startswith(name) for test in failed), name
