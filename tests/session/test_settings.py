"""Settings that travel with the volume: to new nodes, live mounts and replicas, and when they are damaged."""

import json
import shlex
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from release.stored import unpack
from support.mounts import ckptfs, eventually
from support.saving import save
from support.volumes import Volume, flip, restored

from ckptfs.config.editing import Scope, with_values
from ckptfs.errors import CkptfsError, Damaged, Held, UsageError
from ckptfs.remote import Denied
from ckptfs_cli.main import cli
from ckptfs_lifecycle.session import configure, stores


def run(*words):
    """Run a command in this process, which is quicker."""
    return CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)


def carried(remote):
    shown = json.loads(run("config", "show", "--json", "--remote", remote).stdout)
    return {row["key"]: row["value"] for row in shown["settings"] if row["source"] == "volume"}


def damage_newest(remote):
    for path in sorted(remote.glob("settings/*"))[-2:]:
        flip(path)


def steps(directory):
    return sorted(int(path.name.removeprefix("step-")) for path in directory.iterdir())


@pytest.fixture
def three_saves(tmp_path, primary):
    for step in (1, 2, 3):
        save(tmp_path / "saves", step, 100)
    run("import", tmp_path / "saves", "run", "--remote", primary)


def test_set_show_and_unset_need_only_the_remote(primary):
    assert "nothing will be pruned" not in run("config", "set", "keep-last", 3, "--remote", primary).stderr
    run(
        "config",
        "set",
        "keep_best=1",
        "metric",
        "=",
        "loss",
        "mode",
        "min",
        "Grace",
        "6h",
        "--remote",
        primary,
    )
    run("config", "unset", "keep_last", "--remote", primary)
    assert carried(primary) == {"keep_best": "1", "metric": "loss", "mode": "min", "grace": "6h"}
    for words in ("set keep_lats 1", "set hook x", "set keep_within 7", "set grace", "unset metric", "set"):
        with pytest.raises(UsageError):
            run("config", *words.split(), "--remote", primary)
    assert len(list(primary.glob("settings/*"))) == 3 * 2


def test_a_mistake_creates_no_volume(primary):
    for words in ("set keep_best 1", "set keep_last 1 --must-exist", "unset grace", "show"):
        with pytest.raises(CkptfsError):
            run("config", *words.split(), "--remote", primary)
    assert not primary.exists()


def test_an_old_volume_is_upgraded_first_since_the_release_would_ignore_them(tmp_path):
    unpack("one-node", tmp_path)
    remote = tmp_path / "remote"
    assert not carried(remote)
    with pytest.raises(Held):  # Its writer never gave the lease back.
        run("config", "set", "grace", "2h", "--remote", remote)
    assert "Upgrading" in run("config", "set", "grace", "2h", "--remote", remote, "--takeover").stderr
    assert carried(remote) == {"grace": "2h"}


def test_editors_at_the_same_time_lose_nothing(primary):
    def add(number):
        with stores.reading(None, {"remote": [str(primary)]}, print) as store:
            configure.change(store, lambda t: with_values(t, {"keep_last": 1}, Scope(f"r{number}")), print)

    run("config", "set", "grace", "2h", "--remote", primary)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, range(6)))
    with stores.reading(None, {"remote": [str(primary)]}, print) as store:
        assert sorted(policy.path for policy in store.settings.retention) == [f"r{n}" for n in range(6)]


def test_a_live_mount_follows_a_change_made_elsewhere(new_node, tmp_path):
    node = new_node()
    node.configure('grace = "6h"\nmaintenance_interval = 0.1\nfollow_interval = 0.1\nsettle_time = 0')
    said = node.mount().stderr
    assert "nothing will be pruned" in said and "sets grace" in said
    run(*shlex.split(said.partition("run: ckptfs ")[2]))
    for step in (1, 2, 3):
        save(node / "run", step, 100)
    node.sync()
    run("config", "set", "keep_last", 2, "--remote", node.remote)
    eventually(lambda: steps(node / "run") == [2, 3])
    node.umount()
    shutil.rmtree(node.remote / "settings")  # The snapshot has them too.
    assert carried(node.remote) == {"grace": "6h", "keep_last": "2"}


def test_flags_and_a_named_file_rule_one_mount(new_node, tmp_path):
    node = new_node()
    (file := tmp_path / "job.toml").write_text(f'remote = "{node.remote}"\nmaintenance_interval = 0.1')
    run("config", "set", "keep_last", 1, "--config", file)
    said = node("mount", node.dir, "--config", file.name, "--keep-last", 2, cwd=tmp_path).stderr
    assert "in place of the policies" in said and "Only" not in said
    for step in (1, 2, 3):
        save(node / "run", step, 100)
    eventually(lambda: steps(node / "run") == [2, 3])
    file.unlink()
    assert "maintenance_interval  0.1" in run("config", "show", node.dir).stdout
    node.umount()
    assert carried(node.remote) == {"keep_last": "1"}


@pytest.mark.usefixtures("three_saves")
def test_damaged_settings_stop_pruning_and_not_reading(primary):
    run("config", "set", "keep_last", 1, "--remote", primary)
    run("config", "set", "keep_last", 2, "--remote", primary)
    flip(sorted(primary.glob("settings/*"))[-2])
    assert carried(primary) == {"keep_last": "2"}
    assert "settings/" in run("verify", "--remote", primary).output
    assert run("verify", "--repair", "--remote", primary).exit_code == 0
    run("config", "set", "keep_last", 3, "--remote", primary)
    damage_newest(primary)
    for command in ("prune", "gc", "config set grace 1h"):
        with pytest.raises(Damaged, match="settings cannot be read"):
            run(*command.split(), "--remote", primary)
    assert len(restored(primary)) == 3 * 2
    assert run("config", "show", "--remote", primary).exit_code == 1
    assert run("status", "--check", "--remote", primary).exit_code == 1
    run("config", "set", "--force", "--remote", primary)
    run("prune", "--remote", primary)
    assert len(restored(primary)) == 2 * 2
    damage_newest(primary)  # By now a snapshot has this revision.
    assert run("config", "show", "--remote", primary).exit_code == 0


def test_another_volumes_settings_are_not_taken(primary, tmp_path):
    Volume(tmp_path / "store", primary).save("a", b"a")
    run("config", "set", "keep_last", 1, "--remote", tmp_path / "other")
    shutil.copytree(tmp_path / "other/settings", primary / "settings")
    assert "another volume" in run("config", "show", "--remote", primary).stderr and not carried(primary)


def test_replicas_and_promotion_carry_them(tmp_path, primary, replica):
    old = Volume(tmp_path / "old", primary, replica)
    run("config", "set", "keep_last", 1, "--remote", primary)
    old.save("a", b"a")
    assert carried(replica) == {"keep_last": "1"}
    with pytest.raises(UsageError, match="is a replica"):
        run("config", "set", "keep_last", 2, "--remote", replica)
    for count in (2, 3):  # The replica misses these.
        run("config", "set", "keep_last", count, "--store", old.path, "--remote", primary)
    Volume(tmp_path / "new", replica).sync(takeover=True)
    assert carried(replica) == {"keep_last": "1"}
    run("config", "set", "keep_last", 9, "--remote", replica)
    with old.writing(replica) as writing:
        assert [policy.keep_last for policy in writing.store.settings.retention] == [9]


def test_a_move_takes_settings_that_no_snapshot_has(tmp_path, primary, replica):
    volume = Volume(tmp_path / "store", primary, replica)
    volume.save("a", b"a")
    run("config", "set", "grace", "2d", "--remote", primary)
    volume.sync(replica, primary)
    assert carried(replica) == {"grace": "2d"}


@pytest.fixture
def puts(proxy):
    """The key, KMS key and class of each upload. The server has no KMS, so the proxy takes those off."""
    seen, admit = [], proxy.admit
    proxy.issued_keys.add(proxy.env["AWS_ACCESS_KEY_ID"])

    def note(request):
        admit(request)
        request.headers.pop("x-amz-server-side-encryption", None)
        key = request.headers.pop("x-amz-server-side-encryption-aws-kms-key-id", None)
        if request.method == "PUT":
            seen.append((request.key, key, request.headers.get("x-amz-storage-class")))
        if key == "alias/typo":
            request.fault = (400, "KMS.NotFoundException")

    proxy.admit = note
    return seen


def test_every_object_is_encrypted_as_the_volume_says(proxy, puts, tmp_path):
    run("config", "set", "kms_key", "alias/a", "storage_class", "reduced-redundancy", "--remote", proxy.url)
    with Volume(tmp_path / "store", proxy.url).writing() as writing:
        (volume := Volume(tmp_path / "store")).save("a", b"a" * 100, writing)
        assert {key for _, key, _ in puts} == {"alias/a"}
        assert {kind for name, _, kind in puts if name.startswith("packs/")} == {"REDUCED_REDUNDANCY"}
        for words in (("kms_key", "alias/typo"), ("storage_class", "TYPO")):
            with pytest.raises(UsageError):
                run("config", "set", *words, "--remote", proxy.url)
        run("config", "set", "kms_key", "alias/b", "--remote", proxy.url)
        configure.look(writing.store, print)
        puts.clear()
        volume.save("b", b"b" * 100, writing)
        assert {key for _, key, _ in puts} == {"alias/b"}

        run("config", "set", "kms_key", "alias/c", "--remote", proxy.url)
        proxy.inject((403, "AccessDenied"), times=1000, method="GET", key="settings/000000000003")
        configure.look(writing.store, print)
        puts.clear()
        with pytest.raises(Denied, match="settings cannot be read"):
            volume.save("c", b"c" * 100, writing)
    with pytest.raises(Damaged, match="settings cannot be read"):
        Volume(tmp_path / "new", proxy.url).sync(takeover=True)
    assert all(name.startswith("epochs/") for name, _, _ in puts)


@pytest.mark.slow
def test_every_node_of_a_cluster_follows(new_node, proxy, puts, catalog_url):
    env = proxy.env | {"CKPTFS_CATALOG": catalog_url, "CKPTFS_MAINTENANCE_INTERVAL": "0.2"}
    first, second = (new_node(proxy.url, env | {"CKPTFS_FOLLOW_INTERVAL": "0.1"}) for _ in range(2))
    first.mount()
    second.mount()
    run("config", "set", "kms_key", "alias/a", "--remote", proxy.url)
    ckptfs("config", "set", "keep_last", 1, "--store", second.store, env=env)
    time.sleep(2)
    puts.clear()
    for step in (1, 2):
        save(second / "run", step)
        second.sync()
    eventually(lambda: steps(first / "run") == [2])
    assert {key for _, key, _ in puts} == {"alias/a"}
