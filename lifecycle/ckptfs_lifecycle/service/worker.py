"""The worker process, which answers the file system calls that the relay passes on."""

import os
import sys
import threading

import trio

from ckptfs.mount.relay.origins import Origins
from ckptfs.mount.vfs.filesystem import FileSystem
from ckptfs.mount.worker import Worker
from ckptfs_lifecycle.checkpoints.showing import Showing
from ckptfs_lifecycle.service import process
from ckptfs_lifecycle.service.hooks import MountHooks


def _end_with_relay() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    store, arguments = process.start("worker")
    (ending := threading.Thread(target=_end_with_relay, daemon=True)).start()
    view = Showing(store, whole_only=store.settings.whole_only) if store.settings.read_only else None
    worker = Worker(FileSystem(store, MountHooks(store), view), Origins(arguments["origins"]))
    try:
        trio.run(worker.serve, arguments["socket"])
    except Exception:
        ending.join(1)  # A relay that dies may close the socket first, which is no fault to report.
        raise
    os._exit(0)


if __name__ == "__main__":
    main()
