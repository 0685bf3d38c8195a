"""Have simulated nodes create and close 8 shards each, all at once, and print what they wait for.

Each node is a process that sleeps for a round trip's time at each request to PostgreSQL. A leader publishes
meanwhile. The server is asked every few milliseconds which nodes wait for a lock, and the kernel counts how
long each waits for a CPU. docs/reference/performance.md#sizing-a-cluster explains the columns.
"""

import multiprocessing
import signal
import statistics
import threading
import time
from collections import Counter
from importlib import import_module
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psycopg
import rig
from cluster_node import Node

from ckptfs_lifecycle.service.mover import MAX_DELAY_SECONDS
from ckptfs_lifecycle.session.writer import Writer

postgres = import_module("support.postgres")
_WAITING = (
    "SELECT wait_event, COUNT(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' "
    "AND application_name <> ALL (%s) GROUP BY 1"
)
_SAMPLE_SECONDS = 0.005


def _cpu_wait() -> float:
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def _far_from_server(round_trip: float, trips: Counter[str]) -> Any:
    wait = psycopg.Connection.wait

    def delayed(*arguments: Any, **named: Any) -> Any:
        trips["trips"] += 1
        time.sleep(round_trip)
        return wait(*arguments, **named)

    return patch.object(psycopg.Connection, "wait", delayed)


def _save(number: int, top: Path, url: str, round_trip: float, barrier: Barrier, results: Any) -> None:
    """Save twice, and report on the second time, when the statements are prepared."""
    node, trips = Node(number, top, url, 1), Counter[str]()
    for step in (1, 2):
        barrier.wait()
        trips.clear()
        before = time.monotonic(), time.thread_time(), _cpu_wait()
        with _far_from_server(round_trip, trips):
            node.begin_save(b"step-%d" % step, step)
            node.end_save()
        after = time.monotonic(), time.thread_time(), _cpu_wait()
        barrier.wait()
        node.upload()
        barrier.wait()
    results.put([b - a for a, b in zip(before, after, strict=True)] + [trips["trips"]])


def measure(server: Any, top: Path, count: int, round_trip: float) -> list[object]:
    url, context = server.catalog(), multiprocessing.get_context("fork")
    leader = Node(0, top, url, 1)
    leader.store.catalog.close()  # No connection may pass to the children.
    barrier, results = context.Barrier(count + 1, timeout=600), context.SimpleQueue()
    nodes = [
        context.Process(target=_save, args=(number, top, url, round_trip, barrier, results), daemon=True)
        for number in range(1, count + 1)
    ]
    for node in nodes:
        node.start()
    publisher, waits, over = Writer(leader.store, None).publisher(), Counter[str](), threading.Event()
    ((name,),) = server.sql(f"SELECT name FROM nodes WHERE id = {leader.store.catalog.node}", url)

    def publish() -> None:
        """Take a change set as often as a real leader does during a save, and do not wait for its uploads."""
        while not over.wait(MAX_DELAY_SECONDS):
            with (
                _far_from_server(round_trip, Counter()),
                publisher._taken(None, newest_first=True, logs=False),
            ):
                pass

    def sample() -> None:
        with psycopg.connect(server.url, autocommit=True) as connection:
            last = time.monotonic()
            while not over.wait(_SAMPLE_SECONDS):
                rows = connection.execute(_WAITING, [[f"ckptfs {name}"]]).fetchall()
                step, last = time.monotonic() - last, time.monotonic()
                waits.update({kind: waiters * step for kind, waiters in rows})

    for step in (1, 2):
        leader.make_directory(b"step-%d" % step)
        waits.clear()
        over.clear()
        threads = [threading.Thread(target=each) for each in (publish, sample)]
        barrier.wait()
        for thread in threads:
            thread.start()
        barrier.wait()
        over.set()
        for thread in threads:
            thread.join()
        barrier.wait()
        publisher.publish()
    wall, cpu, cpu_wait, trips = zip(*(results.get() for _ in nodes), strict=True)
    for node in nodes:
        node.join()
    leader.store.catalog.close()
    volume = waits.pop("advisory", 0)
    seconds = [max(wall), *map(statistics.mean, (cpu, cpu_wait)), volume / count, waits.total() / count]
    return [count, f"{1000 * round_trip:g}", f"{statistics.mean(trips):.0f}", *(f"{s:.3f}" for s in seconds)]


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 8, 32], metavar="N")
    parser.add_argument("--round-trip", type=float, nargs="+", default=[1.0], metavar="MS")
    options = parser.parse_args()
    rig.s3.forget_own_settings()
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # See seal.has_writer.
    rows = []
    with postgres.postgres_server(max_connections=4 * max(options.nodes) + 50) as server:
        for milliseconds in options.round_trip:
            for count in options.nodes:
                with rig.scratch(options.scratch) as top:
                    rows.append(measure(server, top, count, milliseconds / 1000))
    header = ["Nodes", "Round trip, ms", "Round trips", "Slowest, s", "CPU, s", "Waits for a CPU, s"]
    rig.print_table("Each node", [*header, "For the writers' lock, s", "For rows, s"], rows)


if __name__ == "__main__":
    main()
