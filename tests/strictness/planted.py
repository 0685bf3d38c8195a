"""Tests that pass by their own assertions, each with one fault. test_strictness.py runs them."""

import logging
import os
import threading
import warnings

import pytest
from support.mounts import Node, ckptfs, eventually
from support.strict import SITE

_PLANT = """
import runpy, sys, threading, warnings
runpy.run_path({site!r})
if "mover" in " ".join(sys.orig_argv[1:4]) or "ls" in sys.orig_argv:
    {fault}
"""


def planting(tmp_path, fault):
    """Variables with which a mover, or `ls`, begins with the fault."""
    (tmp_path / "sitecustomize.py").write_text(
        _PLANT.format(site=str(SITE / "sitecustomize.py"), fault=fault)
    )
    return {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}


def log_a_traceback():
    try:
        raise KeyError("planted")
    except KeyError:
        logging.getLogger("anything").exception("It failed.")


def test_a_warning():
    warnings.warn("planted", DeprecationWarning, stacklevel=1)


def test_a_thread_that_dies():
    (thread := threading.Thread(target=lambda: 1 / 0, name="planted")).start()
    thread.join()


def test_a_logged_traceback():
    log_a_traceback()


def test_a_traceback_in_the_log_of_a_store(tmp_path):
    node = Node(tmp_path / "mnt", tmp_path, None)
    (node.store / "ckptfs.log").write_text("Traceback (most recent call last):\nKeyError: 'planted'\n")


def test_a_warning_in_a_command(tmp_path):
    ckptfs("ls", "--help", env=planting(tmp_path, "warnings.warn('planted', PendingDeprecationWarning)"))


def test_a_thread_that_dies_in_a_mount_whose_store_is_then_lost(new_node, tmp_path):
    node = new_node(env=planting(tmp_path, "threading.Thread(target=lambda: {}['planted']).start()"))
    node.mount()
    eventually(lambda: "planted" in node.log)
    node.destroy()


def test_a_traceback_that_a_mount_prints_with_no_fixture_to_look(tmp_path):
    env = planting(tmp_path, "print('Traceback: planted', file=sys.stderr)")
    ckptfs("run", tmp_path / "mnt", "--store", tmp_path / "store", "--", "true", env=env)


@pytest.mark.planted("something else")
def test_a_fault_other_than_the_one_declared():
    log_a_traceback()


@pytest.mark.planted("KeyError: 'planted'")
def test_clean_as_its_fault_is_declared():
    log_a_traceback()


def test_clean_after_all_those(node):
    (node / "file").touch()
    node.umount()
