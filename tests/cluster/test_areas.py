"""What the leader commits while it waits for a node. Each test acts between two rounds of that wait."""

import os
import random
from contextlib import ExitStack, suppress

import pytest
from support.runs import weights
from support.unmounted import Node

from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.nodes import State
from ckptfs.catalog.state import ATTEMPTED, ERROR, SYNC_WANTED
from ckptfs.catalog.upload_queue import AWAITED_HOLDER
from ckptfs.config.retention import Policy
from ckptfs.errors import Cancelled, Interrupted
from ckptfs.model import split, within
from ckptfs.repository import records
from ckptfs.repository.evidence import Ending, Origin
from ckptfs.store import peer_wait
from ckptfs.store.deadlines import Deadline
from ckptfs.store.store import Store
from ckptfs_lifecycle.cluster.uploader import SMALL_BYTES
from ckptfs_lifecycle.hot_tier.deleted import classified, drop_never_uploaded
from ckptfs_lifecycle.publish import commit, leader
from ckptfs_lifecycle.publish.publisher import Publisher
from ckptfs_lifecycle.publish.scope import Scope
from ckptfs_lifecycle.publish.sync import timed_out
from ckptfs_lifecycle.retention.pruner import prune
from ckptfs_lifecycle.session import stores
from ckptfs_lifecycle.session.writer_session import WriterSession

ROUNDS = 3
"""The leader takes a change set in one round, commits it in the next, and then tells the syncs."""


class Volume:
    def __init__(self, nodes, remote):
        self.nodes, self.catalog, self._remote = nodes, nodes[0].catalog, remote
        session = WriterSession(nodes[0].store)
        session.claim(print, create=True)
        self.publisher = Publisher(nodes[0].store, session.lease())

    def publish(self):
        for node in self.nodes:
            node.upload()
        self.publisher.publish()

    def lead(self, script, **options):
        """Publish, and run the generator `script` up to its next `yield` whenever the leader pauses.

        Its end cancels the leader, which is to the others as if that had died.
        """

        class Cancel:
            def wait(self, _seconds):
                return next(script, "ended") == "ended"

        with pytest.raises(Cancelled):
            while True:
                self.publisher.publish(cancel=Cancel(), **options)
                if Cancel().wait(0):
                    raise Cancelled("")

    def sync(self, node):
        """Begin a sync of the node's own runs, and return a test of whether it has ended."""
        self.catalog.set(SYNC_WANTED, ticket := self.catalog.tick())
        scope = Scope(node.catalog, own_runs=True)
        return lambda: scope.is_durable(ticket)

    def in_remote(self):
        """A new store loads the newest snapshot, and refuses one that is not valid."""
        with stores.reading(None, {"remote": [self._remote]}, print) as store:
            return tree_of(store.catalog)


def tree_of(catalog):
    with catalog.read():
        return {path: inode.version for path, inode in catalog.tree.walk(catalog.tree.resolve(b""))}


@pytest.fixture
def volume(tmp_path, catalog_url, monkeypatch):
    monkeypatch.setattr(leader, "_CANCEL_SECONDS", 0)
    monkeypatch.setattr(leader, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(leader.Leader, "_take_at", property(lambda _: 0, lambda *_: None), raising=False)
    remote = str(tmp_path / "remote")
    flags = {"catalog": catalog_url, "remote": [remote], "lease_time": 3600, "threads": 1}
    with ExitStack() as stack:
        nodes = [Node(stack.enter_context(Store(tmp_path / name, flags, create=True))) for name in "abc"]
        for job, node in enumerate(nodes, 1):
            node.catalog.nodes.join(3600, impatient=False)
            node.catalog.nodes.set_state(State.JOINED)
            node.catalog.jobs.record(job, Ending.RUNNING, is_new=True)
            node.origin = Origin(job, 1)
        yield Volume(nodes, remote)


def save(node, run, step):
    node.save(b"%b/step_%d/model.safetensors" % (run, step), weights((run, step), count=99))
    node.check()


def rounds():
    yield from [None] * ROUNDS


def test_a_sync_that_began_before_the_leaders_wait_ends_without_the_slow_node(volume):
    _, quick, slow = volume.nodes
    save(quick, b"ours", 1)
    volume.publish()
    save(slow, b"theirs", 1)
    has_ended = volume.sync(quick)
    volume.lead(rounds())
    assert has_ended()


@pytest.mark.parametrize(
    "change",
    [
        lambda node, _: node.rename(b"theirs/step_1", b"theirs/best"),
        lambda node, _: node.rename(b"ours/step_1", b"theirs/step_0"),
        lambda node, _: node.remove(b"notes"),
        lambda node, slow: (node.remove(b"ours"), save(slow, b"ours", 1)),
    ],
    ids=["rename", "move", "delete", "delete what is then made again"],
)
def test_a_node_that_wrote_no_file_waits_for_the_names_that_it_changed(volume, change):
    first, tidier, slow = volume.nodes
    save(first, b"ours", 1)
    save(slow, b"theirs", 1)
    first.save(b"notes", b"text")
    volume.publish()
    save(slow, b"theirs", 2)

    def script():
        change(tidier, slow)
        has_ended = volume.sync(tidier)
        for _ in rounds():
            yield
            assert not has_ended()

    volume.lead(script())


def test_making_the_directory_above_two_runs_ties_a_node_to_no_other(volume):
    _, quick, slow = volume.nodes
    save(slow, b"theirs", 1)
    slow.save(b"notes", b"text")
    for run in (b"sweep/one", b"sweep/two"):
        save(quick, run, 1)
    quick.upload()
    has_ended = volume.sync(quick)
    volume.lead(rounds())
    assert has_ended() and b"sweep/two/step_1/model.safetensors" in volume.in_remote()


@pytest.mark.parametrize("theirs", [b"theirs", b"sweep/theirs"])
def test_a_run_that_begins_during_the_leaders_wait_goes_on(volume, theirs):
    _, quick, slow = volume.nodes
    save(slow, theirs, 1)
    quick.save(b"sweep/ours/train.log", b"started")

    def script():
        save(quick, b"sweep/ours", 1)
        quick.upload()
        has_ended = volume.sync(quick)
        yield from [None] * (ROUNDS + 1)
        assert has_ended()

    volume.lead(script())
    assert b"sweep/ours/step_1/model.safetensors" in (shown := volume.in_remote()) and theirs not in shown


def test_what_the_leader_waits_for_is_uploaded_first_and_then_the_newest(volume):
    node, catalog, paths = volume.nodes[2], volume.catalog, []
    for step in range(4):
        paths.append(b"run/step_%d/model.safetensors" % step)
        node.save(paths[-1], weights(step, count=SMALL_BYTES // 4))
    versions = [catalog.tree.resolve(path).version for path in paths]
    catalog.versions.add_refs(AWAITED_HOLDER, versions[1:2])
    node.upload()

    def packed_at(step):
        hashes = [each.hash for each in catalog.chunks.extents(versions[step])]
        return max(chunk.born for chunk in catalog.chunks.good_among(hashes).values())

    assert sorted(range(4), key=packed_at) == [1, 3, 2, 0]


def test_a_deleted_save_that_is_only_partly_uploaded_is_dropped_but_never_the_last_good(volume):
    _, quick, slow = volume.nodes
    for step in (1, 2):
        for rank, node in enumerate((quick, slow)):
            node.save(b"run/step_%d/shard-%d.safetensors" % (step, rank), weights((step, rank), count=99))
            node.check()
    for step in (1, 2):
        quick.remove(b"run/step_%d" % step)
    with classified(slow.store):
        drop_never_uploaded(slow.catalog, 1 << 30)
    assert {g.path for g in volume.catalog.generations.in_run(b"run")} == {b"run/step_2"}


def test_a_directory_for_each_save_goes_only_when_the_next_has_arrived(volume):
    """Nothing shows that these belong together, so each is a run."""
    slow = volume.nodes[2]
    slow.save(b"job/amber/last.pt", weights(1, count=99))
    volume.publish()
    slow.save(b"job/coral/last.pt", weights(2, count=99))
    slow.check()
    slow.remove(b"job/amber")
    volume.lead(rounds())
    assert b"job/amber/last.pt" in volume.in_remote()


def test_prune_holds_up_no_snapshot_while_it_waits_for_a_pointer(volume, monkeypatch):
    first, other, slow = volume.nodes
    for step in (1, 2, 3):
        save(slow, b"run", step)
    volume.publish()
    slow.save(b"run/latest", b"step_1")
    timed, waits = peer_wait._timed, []

    def upload_meanwhile(*arguments):
        with other.catalog.server.lock(Lock.SURVEY.name_of(), shared=False, wait=False):
            waits.append(slow.upload())
        return timed(*arguments)

    monkeypatch.setattr(peer_wait, "_timed", upload_meanwhile)
    prune(first.store, b"", [Policy(keep_last=1)])
    assert waits and first.names(b"run") == {b"latest", b"step_1", b"step_3"}


def test_a_pointer_that_is_uploaded_after_the_leaders_first_look_is_evidence(volume):
    slow = volume.nodes[2]
    save(slow, b"run", 1)
    slow.save(b"run/latest", b"step_1")

    def script():
        yield slow.upload()

    volume.lead(script())
    (generation,) = volume.catalog.generations.at(b"run/step_1")
    assert generation.evidence.pointed_by == slow.origin.job


RUNS = (b"a/saves", b"a/more", b"b", b"b/inner", b"c/d/saves", b"c/e")


class Jobs:
    """Changes the tree at random, and compares each snapshot with the states that each run has had."""

    def __init__(self, volume, seed):
        self._volume, self._random = volume, random.Random(seed)
        self._states = [tree_of(volume.catalog)]
        self._shown = dict.fromkeys(RUNS, 0)
        """The earliest state that the remote may be showing of each run."""
        self._changed = {node: {} for node in volume.nodes}
        self._syncs = []

    def act(self):
        pick, tree, step = self._random.choice, self._states[-1], len(self._states)
        node, run, other = pick(self._volume.nodes), pick(RUNS), pick(RUNS)
        saves = sorted(path for path in tree if split(path)[0] == run and b"step_" in path)
        top = run.partition(b"/")[0]
        match pick(["save"] * 4 + ["upload"] * 3 + ["sync", "log", "rotate", "move", "link", "remove"]):
            case "upload":
                pick(self._volume.nodes[:2] * 4 + self._volume.nodes[2:]).upload()
            case "sync":
                self._syncs.append((self._volume.sync(node), self._changed[node]))
                self._changed[node] = {}
            case "log":
                node.save(pick([run + b"/train.log", top + b"/notes", b"notes"]), b"%d" % step)
            case "rotate" if saves:
                node.remove(saves[0])
            case "move" if saves and other in tree:
                node.rename(saves[-1], other + b"/step_%d" % step)
            case "link" if saves:
                node.mkdir(linked := other + b"/step_%d" % step)
                node.link(saves[-1] + b"/model.safetensors", linked + b"/model.safetensors")
            case "remove" if top in tree:
                node.remove(top)
                for changed in (*self._changed.values(), *(each for _, each in self._syncs)):
                    for gone in [each for each in changed if within(each, top)]:
                        del changed[gone]  # Only the node that removed them waits for that.
            case _:
                save(node, run, step)
        self._states.append(now := tree_of(self._volume.catalog))
        self._changed[node] |= {run: step for run in RUNS if _own(run, now) != _own(run, tree)}

    def check(self):
        remote, catalog = self._volume.in_remote(), self._volume.catalog
        is_unconfirmed = catalog.get(ATTEMPTED) != last_snapshot(catalog).key  # The next may undo it.
        for has_ended, changed in list(self._syncs):
            if has_ended():
                self._syncs.remove((has_ended, changed))
                self._shown |= {run: max(self._shown[run], step) for run, step in changed.items()}
        for run, earliest in self._shown.items():
            fitting = [
                step
                for step in range(earliest, len(self._states))
                if _fits(_own(run, remote), _own(run, self._states[step]))
            ]
            assert fitting, (run, remote, self._states[earliest:])
            self._shown[run] = earliest if is_unconfirmed else fitting[0]

    def script(self, steps):
        for _ in range(steps):
            self.check()
            for _ in range(self._random.randint(1, 3)):
                self.act()
            yield


def _own(run, tree):
    """A run's files, without those of a run inside it."""
    inner = [each for each in RUNS if each != run and within(each, run)]
    return {
        path: version
        for path, version in tree.items()
        if version and within(path, run) and not any(within(path, each) for each in inner)
    }


def _fits(shown, state):
    """Older checkpoints may wait behind a newer one, which may since have been deleted."""
    missing = state.keys() - shown.keys()
    return (
        shown.items() <= state.items()
        and all(b"step_" in path for path in missing)
        and not (missing and not any(b"step_" in path for path in shown))
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3, 10))])
def test_each_snapshot_is_valid_and_shows_each_run_in_a_state_that_it_had(volume, seed):
    jobs = Jobs(volume, seed)
    for steps in (12, 8):
        volume.lead(jobs.script(steps), newest_first=True)
    volume.publish()
    assert volume.in_remote() == tree_of(volume.catalog)


def test_a_save_that_was_deleted_before_its_upload_holds_up_no_newer_one_and_becomes_durable(volume):
    _, node, _ = volume.nodes
    save(node, b"run", 1)
    first = volume.catalog.tree.resolve(b"run/step_1/model.safetensors").version
    save(node, b"run", 2)
    node.remove(b"run/step_1")
    second = node.catalog.versions[volume.catalog.tree.resolve(b"run/step_2/model.safetensors").version]
    Publisher(node.store, volume.publisher.lease).pack(
        [second], {second.id: b"model.safetensors"}, None, None
    )
    assert not volume.publisher.publish(newest_first=True)
    assert b"run/step_2/model.safetensors" in volume.in_remote()
    volume.publish()
    assert node.catalog.versions[first].durable


def test_a_leader_that_is_cut_off_while_it_records_a_snapshot_leaves_no_mix(volume, monkeypatch):
    """The next snapshot is another area's alone, so nothing in the journal would put this one right."""
    _, quick, slow = volume.nodes
    shards = [b"theirs/last/optim-%d.safetensors" % rank for rank in range(3)]
    put_all = volume.catalog.published.put_all

    def overwrite(step):
        for path in shards:
            slow.save(path, weights((path, step), count=99))
        for path in (b"theirs/last/DONE", b"theirs/train.log"):
            slow.save(path, b"%d" % step)

    def until_the_second_shard(batch, segment):
        if batch[0][0] == records.path_key(shards[1]):
            raise Interrupted("")
        put_all(batch, segment)

    overwrite(1)
    volume.publish()
    overwrite(2)
    second = tree_of(volume.catalog)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(commit, "_BATCH", 1)
        patch.setattr(volume.catalog.published, "put_all", until_the_second_shard)
        volume.publish()
    overwrite(3)
    slow.store.collect_garbage()
    save(quick, b"ours", 1)
    quick.upload()
    volume.lead(rounds())
    assert b"ours/step_1" in (shown := volume.in_remote()) and second.items() <= shown.items()


@pytest.mark.parametrize("top", [b"", b"job/"])
def test_directories_that_differ_only_in_a_rank_become_durable_together(volume, top):
    def overwrite(step):
        for rank, node in enumerate(volume.nodes[1:]):
            node.save(top + b"rank_%d/model.pt" % rank, weights((rank, step), count=99))
            node.check()

    overwrite(1)
    volume.publish()
    first = volume.in_remote()
    overwrite(2)
    save(volume.nodes[1], b"other_tp2", 1)
    volume.nodes[1].upload()
    volume.lead(rounds())
    assert b"other_tp2/step_1" in (shown := volume.in_remote()) and first.items() <= shown.items()


def test_a_log_that_is_opened_again_before_it_is_sealed_holds_up_nothing(volume):
    """A shell's `> log` closes one descriptor and keeps another."""
    node = volume.nodes[1]
    node.fs.files.closer.flush(node.create(b"train.log"))
    node.open(b"train.log", os.O_RDWR)
    node.save(b"notes", b"text")
    node.upload()
    volume.lead(rounds())
    assert b"notes" in volume.in_remote()


def test_a_sync_that_times_out_tells_what_another_node_is_failing_at(volume):
    first, other, _ = volume.nodes
    first.catalog.set(ERROR, "The bucket is full.")
    said = str(timed_out(other.store, Deadline(5)))
    assert said.startswith("The last changes are not yet durable after 5 s. On ")
    assert ": The bucket is full. To finish" in said


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_leader_whose_connection_is_cut_at_any_point_goes_on(volume, postgres, monkeypatch, seed):
    jobs, chance, server = Jobs(volume, seed), random.Random(seed), volume.catalog.server
    transaction, left = server.transaction, None

    def cutting(mode):
        nonlocal left
        held = getattr(server._held, "connection", None)
        if left and mode.writes and held and (left := left - 1) == 0:
            postgres.sql(f"SELECT pg_terminate_backend({held.info.backend_pid}, 30000)")
        return transaction(mode)

    def uncut(script):
        nonlocal left
        while True:
            kept, left = left, None
            if next(script, "ended") == "ended":
                return
            left = kept
            yield

    monkeypatch.setattr(commit, "_BATCH", 2)
    monkeypatch.setattr(server, "transaction", cutting)
    for _ in range(12):
        left = chance.randint(1, 60)
        with suppress(Interrupted):
            volume.lead(uncut(jobs.script(4)), newest_first=True)
        left = None
    volume.publish()
    assert volume.in_remote() == tree_of(volume.catalog)
