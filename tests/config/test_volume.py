"""The settings that a volume carries: what it may hold, how it is edited, and what comes first."""

import json
from dataclasses import fields

import pytest

from ckptfs.config import editing, sources, volume
from ckptfs.config.editing import Scope, with_values, without_keys
from ckptfs.config.settings import Settings, load_settings
from ckptfs.errors import UsageError
from ckptfs.remote import Denied, RemoteSpec
from ckptfs.remote.storage import Storage

CARRIED = {
    "grace": "6h",
    "rpo": "5min",
    "kms_key": "alias/a",
    "retention": [{"path": "*", "keep_last": "3"}],
    "layout": [{"name": "mine", "pattern": "s(\\d+)"}],
}


@pytest.fixture
def merged(tmp_path):
    def merge(text="", environ=None, **flags):
        (tmp_path / "config.toml").write_text(text)
        own = load_settings(tmp_path / "config.toml", flags, environ or {})
        return volume.with_volume(own, volume.parse(CARRIED))

    return merge


def test_flags_variables_and_the_file_come_first(merged):
    assert merged().grace == 6 * 3600
    assert merged("grace = 3").grace == 3
    assert merged("grace = 3", {"CKPTFS_GRACE": "2"}).grace == 2
    settings = merged("grace = 3", {"CKPTFS_GRACE": "2"}, grace="1")
    assert settings.grace == 1
    rows = [(row.source, row.in_effect) for row in sources.rows(settings, ()) if row.key == "grace"]
    assert rows == [("flag", True), ("file", False), ("volume", False)]
    assert (merged().rpo, merged(tier="bronze").rpo) == (300, None)


def test_policies_are_tried_in_the_order_of_their_sources(merged):
    settings = merged('[[retention]]\npath = "a/*"\nkeep_last = 2', retention={"keep_last": "1"})
    assert [policy.keep_last for policy in settings.retention] == [1, 2, 3]
    assert [r.in_effect for r in sources.rows(settings, ()) if r.key == "keep_last"] == [True, False, False]


def test_a_new_revision_leaves_nothing_of_the_old(merged):
    settings = volume.with_volume(merged('[[retention]]\npath = "a"\nkeep_last = 2'), volume.parse({}))
    assert [policy.keep_last for policy in settings.retention] == [2]
    assert (settings.grace, settings.rpo, settings.layouts) == (3600, None, ())


NODES_OWN = {f.name for f in (*fields(Settings), *fields(RemoteSpec))} - {*volume.KEYS, "layouts"}


@pytest.mark.parametrize("key", sorted({*NODES_OWN, "remote", "config", "store"}))
def test_nothing_of_a_node_is_taken_from_a_volume(key):
    found = volume.from_stored(json.dumps(CARRIED | {key: "/bin/true"}), "")
    assert key in found.problem and volume.with_volume(Settings(), found) == Settings()
    with pytest.raises(UsageError):
        Scope().key(key)
    assert editing.salvaged(json.dumps(CARRIED | {key: "/bin/true"})) == CARRIED


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "[" * 100_000,
        '{"grace": null}',
        '{"retention": [{"keep_last": 0}]}',
        '{"retention": [{"keep_last": 1, "keep_newer_rule": 1}]}',
        '{"retention": [[]]}',
        '{"layout": [{"name": "a", "pattern": "("}]}',
        '{"kms_key": "a\\r\\nHost: b"}',
        '{"kms_key": 7}',
        '{"storage_class": "GLACIER"}',
    ],
    ids=lambda text: text[:40],
)
def test_settings_that_cannot_be_understood_give_no_policy_and_no_upload(text):
    found = volume.from_stored(text, "")
    assert found.problem and not found.retention and editing.salvaged(text) == {}
    with pytest.raises(Denied):
        RemoteSpec("s3://team/a", of_volume=lambda: found.storage).storage_for("packs/1")


def test_a_remotes_own_options_come_first():
    def storage(key, **own):
        carried = Storage("aws:kms", "alias/a", "STANDARD_IA")
        return RemoteSpec("s3://team/a", **own, of_volume=lambda: carried).storage_for(key)[:3]

    assert storage("packs/1") == ("aws:kms", "alias/a", "STANDARD_IA")
    assert storage("meta/1") == ("aws:kms", "alias/a", None)
    assert storage("packs/1", encryption="aes256") == ("AES256", None, "STANDARD_IA")
    assert storage("packs/1", encryption="none", storage_class="standard") == (None, None, "STANDARD")


def test_a_policy_for_fewer_runs_goes_before_one_for_more():
    table = {}
    for runs in (None, "sweeps/*", "/sweeps/big/", "other", "sweeps/big"):
        table = with_values(table, {"keep_last": "2"}, Scope(runs))
    assert [policy.path for policy in volume.parse(table).retention] == [
        "sweeps/big",
        "sweeps/*",
        "other",
        "*",
    ]
    assert len(without_keys(table, ["keep_last"], Scope("other"))["retention"]) == 3
    assert len(without_keys(table, ["retention"], Scope("other"))["retention"]) == 3
    assert without_keys(table, ["retention"], Scope()) == {}


def test_unsetting_touches_only_what_it_names():
    assert without_keys(CARRIED, ["grace"], Scope()) == {k: v for k, v in CARRIED.items() if k != "grace"}
    assert without_keys(CARRIED, [], Scope(layout="mine")).keys() == CARRIED.keys() - {"layout"}
    assert without_keys(CARRIED, ["keep_last"], Scope("absent")) == CARRIED
    table = with_values(CARRIED, {"required": "a.bin, b-*", "marker": "DONE"}, Scope(layout="mine"))
    (layout,) = volume.parse(without_keys(table, ["marker"], Scope(layout="mine"))).layouts
    assert (layout.required, layout.marker) == (("a.bin", "b-*"), None)


def test_what_only_the_file_has_is_named(merged):
    settings = merged('grace = 1\ntier = "gold"\nhot_size = 9\n[[retention]]\npath = "a"\nkeep_last = 2')
    primary = RemoteSpec("s3://team/a", kms_key="alias/b", storage_class="standard_ia")
    assert sorted(sources.only_in_file(settings, primary)) == ["retention", "storage_class", "tier"]


def test_a_named_file_takes_the_place_of_the_stores(tmp_path):
    (tmp_path / "config.toml").write_text("grace = 1\nrpo = 1")
    (named := tmp_path / "etc/job.toml").parent.mkdir()
    with pytest.raises(UsageError, match=r"job\.toml: There is no such file"):
        load_settings(tmp_path / "config.toml", {"config": named}, {})
    named.write_text('grace = 2\nremote = "beside"')
    settings = load_settings(tmp_path / "config.toml", {}, {"CKPTFS_CONFIG": str(named)})
    assert (settings.grace, settings.rpo) == (2, None)
    (copy := tmp_path / "copy").write_text(named.read_text())
    named.unlink()
    (remote,) = load_settings(copy, {"config": named}, {}, is_copy=True).remotes
    assert remote.url == str(tmp_path / "etc/beside")
