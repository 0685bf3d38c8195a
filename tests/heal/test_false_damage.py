"""A remote that denies having a pack for a while costs no checkpoint."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.live import refused
from support.mounts import eventually
from support.runs import Run, weights

ERROR_PAGE = b"<html>Please try again later.</html>".ljust(200_000)


def save(run, step):
    run.write(f"step_{step}/model.safetensors", weights(step))
    run.write("latest", f"step_{step}".encode())


@pytest.fixture
def run(new_node, proxy):
    """Two checkpoints that are cold."""
    node = new_node(proxy.url)
    node.mount("--settle-time", "0")
    run = Run(node, "run")
    for step in (1, 2):
        save(run, step)
        node.sync()
    node("evict", "run/step_2")
    return run


def fail_a_read(run, proxy):
    proxy.inject((404, "NoSuchKey"), 1000, "GET", "packs/")
    with refused(errno.EIO):
        (run / "step_2/model.safetensors").read_bytes()
    assert run.node.states()["run/step_2"] == "quarantined"


@pytest.mark.parametrize("answer", [(404, "NoSuchKey"), ERROR_PAGE], ids=["404", "error page"])
def test_a_read_asks_again_before_it_believes_in_damage(run, proxy, answer):
    proxy.inject(answer, 3, "GET", "packs/")
    assert (run / "step_2/model.safetensors").read_bytes() == weights(2)
    assert set(run.node.states().values()) == {"durable"}


@pytest.mark.parametrize("command", ["heal", "verify", "a new node"])
@pytest.mark.slow(on="verify")
def test_a_checkpoint_that_proves_sound_comes_back(run, proxy, new_node, command):
    fail_a_read(run, proxy)
    assert run.node("heal").stdout == "", "the pack is still missing"
    proxy.heal()
    if command == "a new node":
        run.node.umount()
        run = Run(new_node(proxy.url), "run")
    done = run.node.mount() if command == "a new node" else run.node(command)
    assert "Brought back run/step_2" in done.stdout + done.stderr
    eventually(lambda: (run / "latest").read_bytes() == b"step_2")
    assert (run / "step_2/model.safetensors").read_bytes() == weights(2)
    run.node.sync()
    assert "Kept" not in run.node("evict").stderr, "its chunks are no longer marked as bad"


def test_it_does_not_come_back_in_the_place_of_newer_work(run, proxy):
    fail_a_read(run, proxy)
    proxy.heal()
    run.write("step_2/model.safetensors", weights("the job went on"))
    assert "undelete" in run.node("heal").stdout
    assert (run / "step_2/model.safetensors").read_bytes() == weights("the job went on")


def test_one_that_lost_a_file_before_its_upload_never_comes_back(new_node):
    first, second = new_node(), new_node()
    first.mount()
    first.pause("mover")
    Run(first, "run").save("step_1")
    assert first.states() == {"run/step_1": "local"}
    first.clear()
    first.hot_file(weights("run step_1 optimizer")).unlink()
    first.mount()
    first.umount()
    second.mount()
    assert second.states() == {"run/step_1": "quarantined"}


def test_it_does_not_come_back_into_a_run_that_was_started_again(run, proxy):
    fail_a_read(run, proxy)
    proxy.heal()
    assert "Would bring back run/step_2" in run.node("heal", "--dry-run").stdout
    shutil.rmtree(run.dir)
    run.dir.mkdir()
    assert "undelete" in run.node("heal").stdout and run.names() == []


def test_it_does_not_come_back_under_a_job_that_has_fallen_back(run, proxy):
    fail_a_read(run, proxy)
    store = run.node.store
    job = f"touch {store}/resumed; while [ ! -e {store}/go ]; do sleep 0.1; done; mkdir step_2"
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run.node, "run", run.node.dir, "--", "sh", "-c", job, cwd=run.dir)
        try:
            eventually((run.node.store / "resumed").exists, 60)
            proxy.heal()
            assert "proved sound" in run.node("verify").stderr
        finally:
            (run.node.store / "go").touch()
        running.result()


def test_one_that_only_a_hot_file_has_is_not_called_durable(run, proxy):
    run.node("prefetch")
    proxy.inject((404, "NoSuchKey"), 1000, "GET", "packs/")
    run.node("verify", "--read-data", code=1)
    assert set(run.node.states().values()) == {"local"}
    assert "verify --repair" in run.node.sync().stderr
