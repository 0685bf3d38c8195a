"""Giving, refusing, adding and removing keys."""

import base64
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from support.volumes import Volume, flip, objects, restored

from ckptfs.config.key_source import given_source
from ckptfs.config.settings import load_settings
from ckptfs.errors import CkptfsError, Damaged, KeyRefused, UsageError
from ckptfs.remote import RemoteSpec
from ckptfs.repository import slots
from ckptfs.repository.encryption import parse_key, sealed_for
from ckptfs.repository.repository import Repository
from ckptfs_api import open_volume
from ckptfs_cli.main import cli
from ckptfs_lifecycle.tools.doctor import remotes
from ckptfs_lifecycle.tools.verify.report import verify_and_repair

EVERYTHING = ("packs", "meta", "snapshots", "epochs", "settings", "keys")


def command(*words):
    """Run a command in this process, and return its output. Its error is raised."""
    done = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def opens(remote, key):
    try:
        return open_volume(remote=remote, key_file=key).checkpoints() == []
    except KeyRefused:
        return False


def listed(*where):
    return {each["name"]: each["state"] for each in json.loads(command("key", "list", "--json", *where))}


COMMANDS = ["ls", "status", "gc", "heal", "verify --read-data", "verify --repair", "prune --keep-last 1"]
COMMANDS += ["restore first out", "import team.key x", "evict", "prefetch", "drill", "key list"]
COMMANDS += ["config show", "config set keep_last 2"]


@pytest.mark.parametrize("case", ["missing", "wrong", "needless"])
def test_a_bad_key_is_wrong_usage_and_changes_nothing(case, volume, new_key, tmp_path, monkeypatch):
    monkeypatch.delenv("CKPTFS_KEY_FILE")
    monkeypatch.chdir(tmp_path)
    if case == "needless":
        (volume := Volume(tmp_path / "plain store", tmp_path / "plain")).save("first", b"x")
    key, remote = [] if case == "missing" else ["--key-file", new_key("other.key")], volume.remotes[0]
    said = {"missing": "no key was given", "wrong": "does not open", "needless": "is not encrypted"}[case]
    before = objects(remote, *EVERYTHING)
    for where in (["--store", volume.path], ["--remote", remote]):
        for words in COMMANDS:
            with pytest.raises(KeyRefused, match=said):
                command(*words.split(), *where, *key)
    assert objects(remote, *EVERYTHING) == before and KeyRefused.exit_code == 2
    with volume.store() as store:
        assert not store.catalog.chunks.bad_extents(volume.version("first").id)


def test_doctor_says_whether_the_key_opens_the_remote(volume, primary, key_file, new_key):
    def found(key):
        keys = remotes.Keys(given_source({"key_file": key} if key else {}))
        finding = next(
            remotes.check_remote(RemoteSpec(str(primary)), None, keys, is_primary=True, write=False)
        )
        return f"{finding.state}: {finding.found}"

    assert found(key_file) == "ok: It holds an encrypted volume."
    assert re.match("fail: .*no key was given", found(None))
    assert re.match("fail: .*does not open", found(new_key("other")))


def test_each_way_to_give_the_key(volume, primary, key_file, tmp_path, monkeypatch):
    monkeypatch.delenv("CKPTFS_KEY_FILE")
    text = key_file.read_text()
    secret = bytes.fromhex(text.strip()[-64:])
    (edited := tmp_path / "edited").write_bytes(b"\xef\xbb\xbf" + text.strip().encode() + b" \r\n")
    ways = [{"key_file": edited}, {"key_command": ["cat", str(key_file)]}, {"key": base64.b64encode(secret)}]
    for number, way in enumerate(ways):
        out = open_volume(remote=primary, **way).restore("first", tmp_path / f"out{number}")
        assert out.read_bytes() == volume.files["first"]
    (volume.path / "config.toml").write_text('key_file = "../team.key"')
    command("ls", "--store", volume.path)
    (volume.path / "config.toml").write_text('key_command = "false --not-run"')
    monkeypatch.setenv("CKPTFS_KEY", text)
    command("ls", "--store", volume.path)
    monkeypatch.setenv("CKPTFS_KEY", "overridden")
    command("ls", "--store", volume.path, "--key-command", f"cat {key_file}")


SECRET = "5e" * 32
MISTAKES = {
    "an empty variable": ({}, {"CKPTFS_KEY": ""}, "is empty"),
    "an empty path": ({}, {"CKPTFS_KEY_FILE": " "}, "is empty"),
    "a passphrase": ({}, {"CKPTFS_KEY": "5e5e5e5e correct horse"}, "is not a key"),
    "a key cut short": ({}, {"CKPTFS_KEY": SECRET[:-1]}, "is not a key"),
    "a key for a path": ({"key_file": f"ckptfs-key-{SECRET}"}, {}, "not the path"),
    "a key for a command": ({}, {"CKPTFS_KEY_COMMAND": SECRET}, "not a command"),
    "two keys": ({}, {"CKPTFS_KEY": SECRET, "CKPTFS_KEY_FILE": "/x"}, "only one"),
    "no file": ({"key_file": "/nowhere"}, {}, "cannot be read"),
    "a directory": ({"key_file": "/"}, {}, "cannot be read"),
    "an endless file": ({"key_file": "/dev/zero"}, {}, "is not a key"),
    "a command that is off": ({"key_command": "false"}, {}, "no program"),
    "a command that fails": ({"key_command": f"sh -c 'echo {SECRET}; exit 3'"}, {}, "code 3"),
    "a command that says more": ({"key_command": f"echo key: {SECRET}"}, {}, "is not a key"),
    "no command": ({"key_command": "/nowhere"}, {}, "cannot be run"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_makes_no_volume_and_repeats_no_secret(mistake, tmp_path, primary, monkeypatch):
    flags, variables, said = MISTAKES[mistake]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=said) as caught:
        Volume(tmp_path / "store", primary, **flags).save("x", b"x")
    assert "5e5e5e5e" not in str(caught.value) and not primary.exists()


def test_the_settings_do_not_print_a_key(tmp_path):
    for variables in ({"CKPTFS_KEY": SECRET}, {"CKPTFS_KEY_COMMAND": f"echo {SECRET}"}):
        assert SECRET not in repr(load_settings(tmp_path / "config.toml", {}, variables))


def test_generate_writes_a_private_file_once(tmp_path):
    said = command("key", "generate", path := tmp_path / "k")
    text = path.read_bytes()
    assert parse_key(text).id in said and text.decode()[-30:-1] not in said
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(UsageError, match="exists"):
        command("key", "generate", path)
    assert path.read_bytes() == text


def test_keys_come_and_go_with_no_data_rewritten(volume, primary, replica, key_file, new_key):
    alice, before = new_key("alice.key"), objects(primary, *EVERYTHING[:-1])
    assert not opens(primary, alice)
    command("key", "add", alice, "--name", "alice", "--store", volume.path)
    assert opens(primary, alice) and opens(replica, alice)
    with pytest.raises(UsageError, match="another holder's key"):
        command("key", "remove", "team.key", "--remote", primary)
    with pytest.raises(UsageError, match="no key with that"):
        command("key", "remove", "bob", "--remote", primary)

    command(
        "key", "remove", "team.key", "--remote", primary, "--key-file", alice
    )  # The replica is not named.
    assert objects(primary, *EVERYTHING[:-1]) == before
    assert listed("--remote", primary, "--key-file", alice) == {"team.key": "removed", "alice": "active"}
    assert not opens(primary, key_file) and not opens([primary, replica], key_file)
    with pytest.raises(KeyRefused, match="was removed"):  # The store had a copy of the slot.
        volume.save("second", b"x")
    volume.flags["key_file"] = alice
    volume.save("second", b"x")
    assert not opens(replica, key_file)

    command("key", "add", key_file, "--remote", primary, "--key-file", alice)
    assert opens(primary, key_file)


def test_the_settings_are_sealed_and_travel(volume, primary, replica):
    command("config", "set", "keep_last", "3", "--path", "nightingale/*", "--store", volume.path)
    for remote in (primary, replica):
        stored = objects(remote, "settings")
        assert stored and all(sealed_for(data) for data in stored.values())
        assert "nightingale/*" in command("config", "show", "--remote", remote)


def test_lost_slots_are_damage_and_come_back_from_the_store(volume, primary, replica, key_file):
    first, second = sorted(primary.glob("keys/*"))
    flip(first, 10)
    assert opens(primary, key_file)
    flip(second, 10)
    with pytest.raises(Damaged, match="so is its copy"):
        opens(primary, key_file)
    for remote in (primary, replica):
        shutil.rmtree(remote / "keys")
    with pytest.raises(Damaged, match="is missing"):
        opens(primary, key_file)
    with volume.store() as store:
        report = verify_and_repair(store, b"", 0, print)
    assert report.exit_code == 0 and {problem.kind for problem in report.found.problems} == {"key"}
    assert restored(primary) == restored(replica) == volume.files


def test_of_two_nodes_that_create_a_volume_at_once_one_wins_whole(tmp_path, key_file):
    holder = parse_key(key_file.read_bytes())
    repository = Repository.open(RemoteSpec(str(tmp_path / "remote")), create=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: slots.create_volume(repository, holder, "team"), range(4)))
    assert slots.unlock(repository, repository.read_volume(), holder)
    assert len(objects(tmp_path / "remote", "keys")) == 2

    (tmp_path / "remote/ckptfs.json").unlink()  # As after a kill between the slot and the marker.
    (again := Volume(tmp_path / "store", tmp_path / "remote", key_file=key_file)).save("x", b"x")
    assert listed("--store", again.path, "--key-file", key_file) == {"team.key": "active"}


@pytest.mark.slow
def test_a_replica_is_promoted_and_never_mixes_with_a_plain_volume(volume, primary, replica, tmp_path):
    shutil.rmtree(primary)
    heir = Volume(tmp_path / "heir", replica, primary, takeover=True)
    heir.save("second", b"after the promotion")
    assert restored(primary) == volume.files | heir.files
    (plain := tmp_path / "plain").mkdir()
    Repository.open(RemoteSpec(str(plain))).create_volume()
    with pytest.raises(CkptfsError, match="another volume"):
        heir.sync(replica, plain)
    assert not objects(plain, *EVERYTHING)
