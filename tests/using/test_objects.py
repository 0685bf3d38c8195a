"""Plain objects out and in."""

import json
from functools import partial

import pytest
from support.live import MIB, noise
from support.proxy import DROP, FLIP_UPLOAD, LOSE_REPLY
from support.runs import files_of, weights
from support.s3 import s3_server
from support.saved import saved
from support.volumes import restored

from ckptfs.remote import RemoteSpec, open_remote, plain
from ckptfs_api import CkptfsError, UsageError
from ckptfs_lifecycle.transfer import exporter
from ckptfs_lifecycle.transfer.places import plain_spec

FILES = {
    "model.safetensors": weights(1, count=3 * MIB),
    "sub dir/é+?.bin": bytes(6 * MIB) + noise(99),
    ".metadata": b"commit",
    "page.html": b"<html>",
    "DONE": b"",
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(plain, "PART_BYTES", 5 * MIB)


@pytest.fixture(params=["directory", "s3", "gcs", pytest.param("azure", marks=pytest.mark.slow)])
def url(request, tmp_path):
    return (
        f"file://{tmp_path}/out"
        if request.param == "directory"
        else request.getfixturevalue(request.param).url
    )


def objects_at(url):
    remote = open_remote(RemoteSpec(url))
    return {each.key: remote.get(each.key, 0, each.size) if each.size else b"" for each in remote.list()}


def test_parts_stay_within_every_services_limits():
    for size in (0, 1, 50_000 * MIB, 50_000 * MIB + 1, 5 << 40):
        part = plain.part_size(size)
        assert 5 * MIB <= part <= 4000 * MIB and part % (256 << 10) == 0 and size <= 10_000 * part


def test_what_commits_a_save_comes_last():
    keys = ["s/w.distcp", "s/config.json", "s/inner/.metadata", "s/trainer_state.json", "s/ok.flag", "latest"]
    turns = [exporter.turn_of(key, 1 << 20, ["ok.*"]) for key in keys]
    assert turns == sorted(set(turns))


def test_an_export_that_is_cut_short_is_finished_and_comes_back_in(
    lab, url, run, monkeypatch, new_lab, tmp_path
):
    lab.put("step-1", FILES | {"copy": ".metadata", "up": ".."})
    export, write = partial(run, "restore", "step-1", url, "--json", *lab.flags), plain.NewObject.write

    def cut(self, number, read):
        if number == 2:
            raise CkptfsError("cut")
        return write(self, number, read)

    with monkeypatch.context() as patch, pytest.raises(CkptfsError, match="cut"):
        patch.setattr(plain.NewObject, "write", cut)
        patch.setattr(plain.NewObject, "abandon", lambda _: None)  # As after kill -9.
        export()
    done = {key for key in objects_at(url) if not key.startswith(".ckptfs-part")}
    assert done <= {"sub dir/é+?.bin"}
    result = export()
    assert json.loads(result.stdout)["skipped"] == len(done) and "Left out step-1/up." in result.stderr
    assert objects_at(url) == (expected := FILES | {"copy": b"commit"})
    assert json.loads(export().stdout) == {"files": 6, "size": sum(map(len, expected.values())), "skipped": 6}

    other = new_lab(tmp_path / "other")
    run("import", url, "back", *other.flags)
    assert other.open().import_from(f"{url}/model.safetensors") == 1
    one = {"model.safetensors": FILES["model.safetensors"]}
    assert restored(other.remote) == {f"back/{name}": data for name, data in expected.items()} | one
    assert [t.nans for t in other.open().tensors("model.safetensors")] == [0]


def test_nothing_is_overwritten(lab, url, monkeypatch):
    lab.put("step-1", FILES)
    volume, name = lab.open(), "model.safetensors"
    theirs = FILES[name][:-1] + b"?"
    open_remote(RemoteSpec(url), create=True).put(name, theirs)
    with pytest.raises(UsageError, match="overwrites nothing"):
        volume.export("step-1", url)
    with pytest.raises(UsageError, match="overwrites nothing"):
        volume.export("step-1/DONE", f"{url}/{name}")
    assert objects_at(url) == {name: theirs}
    monkeypatch.setattr(exporter._Export, "_existing", lambda _: {})  # It arrives after the look.
    for source in (name, ".metadata"):
        with pytest.raises(UsageError, match="overwrites nothing"):
            volume.export(f"step-1/{source}", f"{url}/{name}")
    volume.export("step-1/page.html", f"{url}/")
    assert objects_at(url) == {name: theirs, "page.html": b"<html>"}


def test_faults_are_retried_and_stale_uploads_are_aborted(lab, s3, proxy):
    lab.put("step-1", FILES)
    s3.client.create_multipart_upload(Bucket=s3.name, Key=f"{s3.prefix}/model.safetensors")
    for fault in (503, DROP, FLIP_UPLOAD, LOSE_REPLY):
        proxy.inject(fault, method="PUT", key="model")
    proxy.inject(LOSE_REPLY, method="POST", key="model", when=lambda request: "uploadId" in request.query)
    proxy.inject(LOSE_REPLY, method="PUT", key=".metadata")
    lab.open().export("step-1", s3.url)
    assert [r.key for r in proxy.requests if r.method in ("PUT", "POST")][-3:] == [".metadata"] * 2 + ["DONE"]
    assert sum(bool(r.fault) for r in proxy.requests) == 6
    assert {key: s3.read(key) for key in s3.objects()} == FILES
    left = s3.client.list_multipart_uploads(Bucket=s3.name, Prefix=f"{s3.prefix}/model.safetensors")
    assert not left.get("Uploads")
    proxy.requests.clear()
    lab.open().import_from(s3.url, "again")
    assert sum(r.downloaded for r in proxy.requests) < 1.1 * sum(map(len, FILES.values()))
    assert len(proxy.requests) < 40


@pytest.mark.slow
@pytest.mark.parametrize("program", ["orbax_manager", "dcp", "h5_npz"])
def test_objects_are_stored_as_compactly_as_files(program, s3, run, tmp_path):
    files = {name: data for name, data in files_of(saved(program)).items() if isinstance(data, bytes)}
    for name in sorted(files, key=lambda name: (saved(program) / name).stat().st_mtime_ns):
        s3.write(name, files[name])
    sizes = [
        json.loads(run("import", source, ".", "--json", "--remote", tmp_path / name).stdout)["savings"]
        for name, source in (("files", saved(program)), ("objects", s3.url))
    ]
    assert restored(tmp_path / "objects") == files
    assert sizes[1]["stored"] < 1.02 * sizes[0]["stored"]


def test_refusals(encrypted, s3, run, tmp_path, monkeypatch):
    lab = encrypted
    lab.put("step-1", {"model.safetensors": weights(1), "odd\n": b""})
    for key in ("volume/ckptfs.json", "clash/a", "ok/a"):
        s3.write(key, b"x")
    for words, fault in [
        (["restore", "step-1", s3.url], "Add --plaintext"),
        (["restore", "step-1", s3.url, "--plaintext"], "not a name that S3 keeps"),
        (["restore", "step-1", f"file://{lab.remote}/x", "--plaintext"], "inside the volume's remote"),
        (
            ["restore", "step-1", f"{s3.url}/volume", "--plaintext", "--exclude", "odd*"],
            "holds a ckptfs volume",
        ),
        (["restore", "step-1", tmp_path / "out", "--kms-key", "k"], "apply only to objects"),
        (["import", f"{s3.url}/volume"], "holds a ckptfs volume"),
        (["import", s3.url], "volume holds a ckptfs volume"),
        (["import", f"{s3.url}/o"], "no objects"),
    ]:
        with pytest.raises(UsageError, match=fault):
            run(*words, *lab.flags)
    assert len(s3.objects()) == 3
    run("restore", "step-1/model.safetensors", f"{s3.url}/ok/", "--plaintext", *lab.flags)
    assert s3.read("ok/model.safetensors") == weights(1)

    read, listed = plain.Plain.read, plain.Plain.list
    with monkeypatch.context() as patch, pytest.raises(CkptfsError, match="ok/a changed while it was read"):
        patch.setattr(
            plain.Plain, "read", lambda *args: (read(*args), s3.write("ok/a", b"longer"))[0][: args[3]]
        )
        lab.open().import_from(f"{s3.url}/ok")
    for key in ("a/b", "x//y", "../up"):  # MinIO itself refuses such names.
        monkeypatch.setattr(
            plain.Plain,
            "list",
            lambda *args, key=key: iter(
                [*(found := [*listed(*args)]), *(e._replace(key=key) for e in found)]
            ),
        )
        with pytest.raises(UsageError, match="no file can be called"):
            lab.open().import_from(f"{s3.url}/clash")
    assert not any(lab.open().checkpoints(name) for name in ("ok", "clash"))


def test_a_prefix_above_a_volume_is_no_way_into_it(lab, new_lab, tmp_path):
    other = new_lab(tmp_path / "other", tmp_path / "theirs")
    other.put("kept", {"a": b"a"})
    for name, fault in ("remote", "inside the volume's remote"), ("theirs", "theirs holds a ckptfs volume"):
        lab.put(f"runs/{name}", {"model.safetensors": weights(1)})
        with pytest.raises(UsageError, match=fault):
            lab.open().export("runs", f"file://{tmp_path}", include=name)
        assert not (tmp_path / name / "model.safetensors").exists()


def test_a_destination_gets_the_options_that_are_meant_for_it(lab, tmp_path):
    (config := tmp_path / "config.toml").write_text("""
        remote = [
            {url = "s3://team/run7", endpoint = "http://127.0.0.1:1", kms_key = "team"},
            {url = "s3://partner/in", endpoint = "http://127.0.0.1:2", encryption = "AES256"},
        ]""")
    with lab.writer.store("s3://team/run7", config=str(config)) as store:

        def options(url, *given):
            spec = plain_spec(store, url, *given)
            return spec.endpoint[-1], *spec.storage_for("model.pt")[:2]

        assert options("s3://team/run70") == ("1", "aws:kms", "team")
        assert options("s3://models/x") == ("1", None, None)
        assert options("s3://partner/in/x") == ("2", "AES256", None)
        assert options("s3://partner/in/x", None, "mine") == ("2", "aws:kms", "mine")


@pytest.mark.slow
def test_the_server_encrypts_large_and_small_objects(new_lab, run, tmp_path, monkeypatch):
    monkeypatch.setenv("MINIO_KMS_SECRET_KEY", "trial:" + "A" * 43 + "=")
    with s3_server(tmp_path / "s3") as server, server.bucket() as bucket, server.bucket() as other:
        for name, value in bucket.env.items():
            monkeypatch.setenv(name, value)
        lab = new_lab(tmp_path, bucket.url)
        lab.put("step-1", FILES)
        run("config", "set", "kms_key", "trial", *lab.flags)
        run("restore", "step-1", f"{bucket.url}-out", *lab.flags)
        run("restore", "step-1", f"{other.url}-out", "--encryption", "AES256", *lab.flags)
        for place, kind in ((bucket, "aws:kms"), (other, "AES256")):
            heads = [server.client.head_object(Bucket=place.name, Key=f"volume-out/{key}") for key in FILES]
            assert {head["ServerSideEncryption"] for head in heads} == {kind}
            assert objects_at(f"{place.url}-out") == FILES
