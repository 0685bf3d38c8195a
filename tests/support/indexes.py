"""Makes a small volume's index behave as a large one's does."""

import os
from pathlib import Path


def small_index_env():
    """The variables with which commands and mounts write tiny parts."""
    paths = [str(Path(__file__).with_name("small_index")), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
