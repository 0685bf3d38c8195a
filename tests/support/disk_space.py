"""Frees the files of each test that passes. Kept, those of one run would take tens of gigabytes.

pytest's own `tmp_path_retention_policy` does not fit. It deletes a store's log before `strict` has read it,
and it gives a directory's name out again, which tests on a shared mount take for the name of their run.
"""

import shutil

import pytest

_FAILED = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.stash[_FAILED] = True
    if report.when == "teardown" and _FAILED not in item.stash and (top := item.funcargs.get("tmp_path")):
        shutil.rmtree(top, ignore_errors=True)
        top.mkdir(exist_ok=True)
    return report
