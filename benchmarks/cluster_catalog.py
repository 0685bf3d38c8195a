"""Drive a PostgreSQL catalog with simulated nodes of 8 shards each, and print what a save costs it.

The nodes take turns in this process, so nobody waits for a lock, and the figures are counts and CPU time.
A sample of them saves once. Then all save, and the sample, which now stores deltas, is measured.
docs/reference/performance.md#sizing-a-cluster explains the columns.
"""

import signal
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import rig
from cluster_meter import Meter
from cluster_node import REAL_CHUNK, RUN, SHARDS, Node, scale_to_miniatures

from ckptfs.formats.chunker import SMALL_TENSOR
from ckptfs.model import join
from ckptfs.repository.generation import State
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.retention.gc.collector import collect
from ckptfs_lifecycle.session.writer import Writer

postgres, cluster = (import_module(f"support.{name}") for name in ("postgres", "cluster"))
SERVER = {
    "shared_preload_libraries": "pg_stat_statements",
    "shared_buffers": "512MB",
    "autovacuum": "off",  # It is run between the saves, so that it counts toward no phase.
    "fsync": "off",
}
COLUMNS = {
    "statements": "Statements",
    "rows": "Rows",
    "pages": "Pages",
    "writes": "Writes",
    "trips": "Round trips",
    "locked writes": "Writes in lock",
    "locked trips": "Round trips in lock",
    "lock": "CPU in lock, ms",
    "server": "Server CPU, ms",
    "client": "Node CPU, ms",
    "gets": "GETs",
}
EACH_NODE = ("Write", "Upload", "Tidy", "Poll", "Start", "Resume")
ONE_NODE = ("Publish", "Rotate", "Collect", "First start")
UNMEASURED = "The rest"
IDLE_SECONDS = 10
_SIZE = "SELECT SUM(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE schemaname = current_schema"


def simulate(
    server: Any, top: Path, count: int, shape: tuple[int, int], sampled: int
) -> tuple[Meter, list[object]]:
    """Return the costs, and a row about the catalog's size. `shape` gives a shard's chunks and their size."""
    url, meter = server.catalog(), Meter(server)
    nodes = [Node(number, top, url, *shape) for number in range(count)]
    leader, others, sample = nodes[-1], nodes[sampled:], nodes[:sampled]
    catalog, publisher = leader.store.catalog, Writer(leader.store, None).publisher()

    def phase(name: str, work: Callable[[Node], object], among: Sequence[Node] = sample) -> None:
        with meter.phase(name):
            for node in among:
                work(node)

    def publish(name: str = "Publish") -> None:
        phase(
            name, lambda _: (publisher.publish(newest_first=True), leader.store.collect_garbage()), [leader]
        )

    def save(step: int, besides: Sequence[Node]) -> int:
        def everyone(name: str, work: Callable[[Node], object]) -> None:
            phase(UNMEASURED, work, besides)
            phase(name, work)

        leader.make_directory(name := b"step-%d" % step)
        everyone("Write", lambda node: node.begin_save(name, step))
        publish()  # The leader does not wait for the end of a save.
        everyone("Write", Node.end_save)
        everyone("Upload", lambda node: (node.sync_locally(), node.upload()))
        publish()
        (saved,) = catalog.generations.at(join(RUN, name))
        assert saved.state is State.CURRENT and ranking.is_durable(catalog, saved), saved.info.fault
        assert len(saved.versions()) == (len(besides) + len(sample)) * SHARDS
        server.sql("VACUUM ANALYZE")
        return int(server.sql(_SIZE, url)[0][0])

    with meter.watching():
        first = save(1, ())
        phase(UNMEASURED, Node.poll)
        meter.costs.clear()
        meter.queries.clear()
        second = save(2, others)
        leader.delete(b"step-1")
        publish(UNMEASURED)
        phase("Tidy", Node.poll)
        phase("Poll", Node.poll)
        phase("First start", Node.look_for_damage, [leader])
        phase("Start", Node.look_for_damage)
        phase("Resume", lambda node: node.resume(b"step-2", 2, nodes[nodes.index(node) - 1].ranks))
        phase("Rotate", lambda node: node.delete(b"step-2"), [leader])
        publish()
        deltas = server.sql("SELECT COUNT(base) FROM chunks", url)[0][0] / (len(sample) * SHARDS * shape[0])
        leader.remove_run()  # Otherwise gc would keep its last checkpoint.
        publish(UNMEASURED)
        phase("Collect", lambda _: collect(leader.store, publisher), [leader])
        assert server.sql("SELECT COUNT(*) FROM chunks", url)[0][0] == 0
    for node in nodes:
        node.store.catalog.close()
    return meter, [count, f"{(second - first) / 1e6:.1f}", f"{deltas:.0%}"]


def cells(cost: dict[str, float], share: float) -> list[str]:
    return [f"{cost[key] / share * (1000 if 'ms' in title else 1):,.0f}" for key, title in COLUMNS.items()]


def idle_mounts(server: Any, top: Path) -> list[list[object]]:
    """A real mount alone, which leads, and what a second one adds."""
    meter, rows, before = Meter(server), [], [0.0] * 4
    with cluster.Cluster(top, server.catalog()) as mounts:
        for role in ("Leader", "Any other"):
            mounts.new().mount()
            time.sleep(3)
            with meter.phase(role):
                time.sleep(IDLE_SECONDS)
            cost = meter.costs[role]
            writes = sum(n["statements"] for q, n in meter.queries[role].items() if "advisory_xact_lock" in q)
            ((sessions,),) = server.sql(
                "SELECT COUNT(*) FROM pg_stat_activity WHERE application_name LIKE 'ckptfs %'"
            )
            now = [each / IDLE_SECONDS for each in (cost["statements"], writes, 1000 * cost["server"])] + [
                sessions
            ]
            rows.append([role, *(f"{a - b:.0f}" for a, b in zip(now, before, strict=True))])
            before = now
    return rows


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[8, 32, 128], metavar="N")
    parser.add_argument(
        "--chunks", type=int, default=3, metavar="N", help="tensors a shard; 1 GB has about 500"
    )
    parser.add_argument("--sample", type=int, default=2, metavar="N", help="how many nodes are measured")
    parser.add_argument("--full-size", action="store_true", help="chunks of 2 MiB, and not miniatures")
    parser.add_argument("--idle", action="store_true", help="also measure two real mounts at rest")
    parser.add_argument("--queries", type=int, default=0, metavar="N", help="list each phase's N costliest")
    options = parser.parse_args()
    if min([options.chunks, options.sample, *options.nodes]) < 1:
        parser.error("--nodes, --chunks and --sample must be at least 1.")
    rig.s3.forget_own_settings()
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # See sealing.has_writer.
    if not options.full_size:
        scale_to_miniatures()
    shape = options.chunks, REAL_CHUNK if options.full_size else SMALL_TENSOR
    meters, sizes = {}, []
    with postgres.postgres_server(**SERVER, max_connections=3 * max([0, *options.nodes]) + 50) as server:
        if options.idle:
            header = [
                "Mount",
                "Statements a second",
                "Write transactions a second",
                "Server CPU, ms a second",
            ]
            with rig.scratch(options.scratch) as top:
                rig.print_table("At rest", [*header, "Connections"], idle_mounts(server, top))
        for count in options.nodes:
            with rig.scratch(options.scratch) as top:
                meters[count], size = simulate(server, top, count, shape, options.sample)
            sizes.append(size)
    for title, phases in (
        (("Each node", EACH_NODE), ("One node, for the cluster", ONE_NODE)) if meters else ()
    ):
        rows = (
            [name, count, *cells(meter.costs[name], min(count, options.sample) if name in EACH_NODE else 1)]
            for name in phases
            for count, meter in meters.items()
        )
        rig.print_table(title, ["Phase", "Nodes", *COLUMNS.values()], rows)
    if sizes:
        rig.print_table(
            "The catalog", ["Nodes", "The save adds, MB", "The sample's chunks that are deltas"], sizes
        )
    for count, meter in meters.items() if options.queries else ():
        for name, queries in meter.queries.items():
            ranked = sorted(queries.items(), key=lambda item: -item[1].total())[: options.queries]
            rows = ([n["statements"], n["rows"], n["pages"], query[-150:]] for query, n in ranked)
            rig.print_table(f"{name}, {count} nodes in all", ["Statements", "Rows", "Pages", "Query"], rows)


if __name__ == "__main__":
    main()
