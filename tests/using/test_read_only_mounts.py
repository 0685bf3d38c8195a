"""What read-only mounts show of a run that is saving and rotating."""

import errno
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
from support.live import live, opened, refused
from support.mounts import eventually
from support.runs import Run, files_of, weights

from ckptfs.catalog.state import SNAPSHOT
from ckptfs_api import TimedOut, UsageError, open_volume


@pytest.fixture(scope="module")
def mounts(tmp_path_factory):
    top, env = tmp_path_factory.mktemp("mounts"), {"CKPTFS_FOLLOW_INTERVAL": "0.1s"}
    with (
        live(top / "writer") as writer,
        live(top / "plain", "--read-only", remote=writer.node.remote, env=env) as plain,
        live(top / "whole", "--read-only", "--whole-only", remote=writer.node.remote, env=env) as whole,
    ):

        def publish():
            writer.sync()
            for reader in (plain, whole):
                eventually(lambda r=reader: r.catalog.get(SNAPSHOT) == writer.catalog.get(SNAPSHOT))

        yield SimpleNamespace(writer=writer, plain=plain, whole=whole, publish=publish)


@pytest.fixture
def job(mounts, request):
    with Run(mounts.writer.node, request.node.name[5:20]) as run:
        yield run


def test_whole_only_never_shows_a_save_in_progress(mounts, job):
    shown, volume = mounts.whole.dir / job.name, open_volume(mounts.whole.dir)

    def after(change, *names):
        change()
        mounts.publish()
        assert sorted(os.listdir(shown)) == [*names, "train.log"]
        assert [c.mounted_path for c in volume.follow(shown, timeout=0)] == [shown / name for name in names]

    job.write("train.log", b"log")
    after((job / "step-1").mkdir)
    after(lambda: job.write("step-1/model.safetensors", weights(1)))
    assert (mounts.plain.dir / job.name / "step-1/model.safetensors").exists()
    assert not (shown / "step-1").exists()
    with pytest.raises(TimedOut, match="step-1 is not finished"):
        open_volume(mounts.writer.dir).wait(job.name, timeout=0)
    after(lambda: job.write("step-1/optimizer.safetensors", weights(2)))
    after(lambda: job.write("step-2/model.safetensors", weights(3)), "step-1")
    after(lambda: job.write("step-2/optimizer.safetensors", weights(4)), "step-1", "step-2")
    after(lambda: job.save("tmp-step-3"), "step-1", "step-2")
    after(lambda: (job / "tmp-step-3").rename(job / "step-3"), "step-1", "step-2", "step-3")
    assert files_of(shown) == job.files()


def test_a_fixed_name_shows_the_last_finished_save(mounts, job):
    for seed in ("one", "two"):
        job.save("last", seed)
    mounts.publish()
    before = job.files()
    job.write("last/model.safetensors", weights("three"))
    mounts.publish()
    assert files_of(mounts.whole.dir / job.name) == before
    job.write("last/optimizer.safetensors", weights("four"))
    mounts.publish()
    eventually(lambda: files_of(mounts.whole.dir / job.name) == job.files())


def test_a_rotation_in_the_background_never_passes_for_a_finished_save(mounts, job):
    for step in (1, 2, 3):
        for name in ("rank0.safetensors", "rank1.safetensors", "spare.safetensors"):
            job.write(f"step-{step}/{name}", weights(f"background {step} {name}"))
    mounts.publish()
    saved = files_of(job / "step-1")
    (job / "step-1/rank1.safetensors").unlink()
    (job / "step-2/spare.safetensors").unlink()
    job.write("step-4/rank0.safetensors", weights("background"))
    mounts.publish()
    top = mounts.whole.dir / job.name
    eventually(lambda: sorted(os.listdir(top)) == ["step-2", "step-3"])
    assert files_of(top / "step-1") == saved and files_of(top / "step-2") == files_of(job / "step-2")
    volume = open_volume(mounts.whole.dir)
    assert [volume.wait(job.name, after=step).state for step in (0, 1)] == ["deleted", "durable"]


@pytest.mark.parametrize("kind", ["plain", "whole"])
def test_rotated_checkpoints_can_be_finished(mounts, job, kind, run):
    for step in (1, 2, 3):
        job.save(f"step-{step}", f"{kind} {step}")
    mounts.publish()
    reader = getattr(mounts, kind)
    top, saved = reader.dir / job.name, files_of(job / "step-1")
    with opened(top / "step-1", os.O_RDONLY) as directory:
        assert (top / "step-1/model.safetensors").read_bytes() == saved["model.safetensors"]
        assert (top / "step-1/optimizer.safetensors").exists()
        (job / "step-1/optimizer.safetensors").unlink()
        mounts.publish()
        assert (top / "step-1/optimizer.safetensors").stat().st_size == len(saved["optimizer.safetensors"])
        for step in (1, 2):
            shutil.rmtree(job / f"step-{step}")
        mounts.publish()
        assert os.listdir(top) == ["step-3"]
        assert files_of(top / "step-1") == saved
        assert sorted(os.listdir(directory)) == sorted(saved)
        with open(os.open("optimizer.safetensors", os.O_RDONLY, dir_fd=directory), "rb") as file:
            if kind == "whole":
                os.kill(reader.node.pids()["worker"], signal.SIGKILL)
                assert files_of(top / "step-1") == saved
            assert file.read() == saved["optimizer.safetensors"]
    with refused(errno.ENOENT):
        os.stat(top / "step-1/other")
    assert (top / "step-2").exists() == (kind == "whole")
    found = run("wait", top, "--after", "1").stdout
    assert found == f"{top}/step-{2 if kind == 'whole' else 3}\n"
    assert reader.catalog.tree.resolve(f"{job.name}/step-1".encode()) is None
    with open_volume(reader.dir).open(f"{job.name}/step-1", "model.safetensors", deleted=True) as file:
        assert file.read() == saved["model.safetensors"]


def test_what_is_not_uploaded_yet_is_read_from_the_store(mounts, job, run):
    mover = mounts.writer.node.pause("mover")
    try:
        job.write("notes", data := weights(5))
        mounts.writer.version(job / "notes")
        with open_volume(mounts.writer.dir).open(job / "notes") as file:
            assert file.seek(9) and file.read() == data[9:]
        assert run("restore", job / "notes", "-").stdout_bytes == data
    finally:
        os.kill(mover, signal.SIGCONT)


def test_a_writer_cannot_be_whole_only(run, tmp_path):
    with pytest.raises(UsageError, match="Add --read-only"):
        run(
            "mount",
            tmp_path / "mnt",
            "--store",
            tmp_path / "store",
            "--remote",
            tmp_path / "r",
            "--whole-only",
        )
