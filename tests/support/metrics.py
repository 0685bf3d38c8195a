"""Reading a mount's metrics, and checking them with promtool."""

import os
import subprocess
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.s3 import find_tool


def promtool(*arguments, **options):
    if not (program := find_tool("promtool")):
        in_ci = os.environ.get("CI", "").lower() in ("true", "1")
        (pytest.fail if in_ci else pytest.skip)("needs promtool, which scripts/setup --dev installs")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def get(port, path):
    """The status and the text; 0 if nothing listens."""
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
    except ConnectionError:
        return 0, ""
    finally:
        connection.close()


def samples(text):
    """Each value by its name less `ckptfs_`, followed by its label if it has one besides `store`."""
    return {
        " ".join([s.name.removeprefix("ckptfs_"), *(v for k, v in s.labels.items() if k != "store")]): s.value
        for family in text_string_to_metric_families(text)
        for s in family.samples
    }


def scrape(port):
    code, text = get(port, "/metrics")
    return samples(text) if code == 200 else {}
