"""Making a process give way to the others on its machine."""

import os
from contextlib import suppress
from pathlib import Path


def give_way(niceness: int) -> None:
    """Lower this process's priority. Call it before starting threads.

    Where the kernel has autogroups, niceness counts only within a session, and a mount is not in its job's.
    So the process gets a session of its own, and that is given the same niceness.
    """
    niceness = os.nice(niceness)
    with suppress(OSError):
        os.setsid()
        Path("/proc/self/autogroup").write_text(str(niceness))
