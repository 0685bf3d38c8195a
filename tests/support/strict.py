"""Fails any test during which a traceback is logged, or a ckptfs process warns or loses a thread.

In the test's own process, pytest's `filterwarnings = error` sees to warnings and threads. A test that plants
such a fault says so with `@pytest.mark.planted(PATTERN)`.
"""

import json
import logging
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

SITE = Path(__file__).with_name("strict_site")
_read_up_to = {}
"""For each store's log that is known."""


def watch_log(path):
    _read_up_to.setdefault(Path(path), 0)


def _news_in(log):
    """A log that has shrunk is a new one."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(_read_up_to[log] if _read_up_to[log] <= os.fstat(file.fileno()).st_size else 0)
        text, _read_up_to[log] = file.read(), file.tell()
        return text.decode(errors="replace")
    return ""


class Watcher(logging.Handler):
    def __init__(self, reports):
        super().__init__()
        self._reports, self._logged = reports, []

    def emit(self, record):
        if "Traceback (most recent call last)" in (text := self.format(record)):
            self._logged.append(f"A traceback was logged:\n{text}")

    def _take_faults(self):
        faults, self._logged = self._logged, []
        for kind, text in map(json.loads, self._reports.readlines()):
            watch_log(text) if kind == "log" else faults.append(text)
        for log in list(_read_up_to):
            faults += [
                f"There is a traceback in {log}:\n{text}" for text in [_news_in(log)] if "Traceback" in text
            ]
        return faults

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item):
        """After the fixtures, so that what a mount does as it ends counts too."""
        try:
            result = yield
        finally:
            faults = self._take_faults()
        planted = [mark.args[0] for mark in item.iter_markers("planted")]
        if faults := [fault for fault in faults if not any(re.search(each, fault) for each in planted)]:
            pytest.fail("\n".join(dict.fromkeys(faults)), pytrace=False)
        return result


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "planted(pattern): tracebacks and warnings that match are the test's own"
    )
    reports = tempfile.NamedTemporaryFile("r", prefix="ckptfs-faults-")  # noqa: SIM115
    os.chmod(reports.name, 0o622)
    os.environ["STRICT_REPORTS"] = reports.name
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(SITE))))
    watcher = Watcher(reports)
    config.pluginmanager.register(watcher)
    logging.getLogger().addHandler(watcher)
    config.add_cleanup(reports.close)
