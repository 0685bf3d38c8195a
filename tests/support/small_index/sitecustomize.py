"""Gives the processes of a test an index of many tiny parts, for which no upload waits."""

import os
import runpy

from ckptfs.catalog import limits

limits.INDEX_PART_BYTES, limits.INDEX_WAIT_BYTES = 600, 0
if "STRICT_REPORTS" in os.environ:
    runpy.run_path(os.path.join(os.path.dirname(__file__), "../strict_site/sitecustomize.py"))
