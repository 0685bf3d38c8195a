import os
from html.parser import HTMLParser

import pytest
from support.mounts import eventually, tree_of
from support.runs import Run, weights
from support.volumes import Volume

from ckptfs.catalog.state import EPOCH
from ckptfs.model import show
from ckptfs_lifecycle.checkpoints.history import Save
from ckptfs_lifecycle.checkpoints.job_history import Start
from ckptfs_lifecycle.tools.report import charts
from ckptfs_lifecycle.tools.report.recovery import Miss, misses, recovery_point
from ckptfs_lifecycle.transfer.importer import import_tree

HOSTILE = [
    "<script>alert(1)<\\script><img src=x onerror=alert(1)>",
    "\"'><svg onload=alert(1)>&amp;<!--",
    os.fsdecode(b"caf\xe9\xff"),
    "two\nlines\x1b[31m\u202e",
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_bytes().decode("utf-8"))
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.append(f"{tag}.{dict(attrs).get('class', '')}")
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def report(command, tmp_path):
    def run(*given):
        command("report", *given, "--output", tmp_path / "page.html")
        return Page(tmp_path / "page.html")

    return run


def test_it_shows_what_retention_keeps_and_deletes_nothing(report, command, volume):
    (volume.path / "config.toml").write_text("[[retention]]\nkeep_last = 2\n")
    page = report("--store", volume.path)
    assert [page.tags.count(mark) for mark in ("circle.keep", "circle.delete", "rect.stored")] == [2, 1, 3]
    assert "run/step-20.safetensors: kept by keep-last" in page.texts
    assert len(command("ls", "--store", volume.path, "--json")) == 3
    command("prune", "--store", volume.path)
    command("gc", "--store", volume.path, "--grace", "0")
    page = report("--store", volume.path)
    assert [page.tags.count(mark) for mark in ("circle.gone", "rect.raw", "rect.stored")] == [1, 3, 2]


def test_names_stay_text_and_nothing_is_loaded(report, tmp_path, remote):
    volume = Volume(tmp_path / "store", remote)
    with volume.writing() as writing:
        for number, name in enumerate(HOSTILE):
            (source := tmp_path / f"source{number}" / name).mkdir(parents=True)
            (source / f"{name}-7.safetensors").write_bytes(weights(number))
            import_tree(writing, source, os.fsencode(name))
    page = report("--store", volume.path)
    for name in HOSTILE:
        assert show(os.fsencode(name)) in page.texts
        assert show(os.fsencode(f"{name}/{name}-7.safetensors")) in page.texts
    assert not {tag.split(".")[0] for tag in page.tags} & {"script", "img", "link", "a", "iframe"}
    assert not {name for name in page.attributes if name.startswith("on") or name in ("src", "href")}
    assert "url(" not in page.text and "@import" not in page.text
    assert report(HOSTILE[2], "--store", volume.path).tags.count("section.") == 1


def test_a_remote_alone_and_an_empty_volume(report, command, volume, remote, tmp_path):
    page = report("--remote", remote, "--rpo", "1ms")
    assert page.tags.count("circle.present") == 3 and "RPO missed" not in page.text
    assert "Only the store that saw" in page.text
    assert "RPO missed" not in report("--store", volume.path, "--rpo", "1ms").text  # Imports are no job.
    Volume(tmp_path / "empty", tmp_path / "nothing").sync()
    assert "No checkpoints yet" in report("--store", tmp_path / "empty").text
    assert command("report", "--remote", remote, "-o", "-").stdout.startswith("<!DOCTYPE html>")
    assert "Give another --output" in command("report", "--remote", remote, "-o", tmp_path, code=2).stderr
    assert "There is no" in command("report", "absent", "--remote", remote, "-o", "-", code=2).stderr


def test_a_store_without_a_mount_is_reported_in_an_outage(report, command, volume, remote, tmp_path):
    (volume.path / "config.toml").write_text(f'remote = "{remote}"\n')
    remote.rename(tmp_path / "away")
    assert report("--store", volume.path).tags.count("circle.present") == 3
    command("report", "--remote", remote, "-o", "-", code=3)


def save(whole_at, durable_at):
    return Save(whole_at, "run", "p", None, 1, whole_at - 1, whole_at, durable_at, bool(durable_at), 0)


def missed(saves, starts=(), waiting=(), now=9000):
    return misses(recovery_point(saves, waiting, starts, now)["run"], 150)


def test_an_outage_is_one_miss_and_a_finished_run_none():
    assert missed([save(100, 110), save(200, 210)]) == []
    outage = [save(100, 110), save(200, None), save(300, 700), save(400, 600), save(500, 520), save(600, 610)]
    assert missed(outage) == [Miss(250, 520, 420)]
    assert missed([save(100, 110), save(200, None)], waiting={200}) == [Miss(250, 9000, 8900)]
    assert missed([save(100, 110), save(200, None)]) == []  # The job deleted it.


def test_a_pause_between_jobs_is_no_miss_but_a_job_that_stops_saving_is():
    saves, first = [save(100, 110), save(5100, 5110)], Start(0, "job", 120, 0)
    assert missed(saves, [first, Start(5000, "job", 5120, 0)]) == []
    assert missed(saves, [first, Start(4000, "job", 5120, 0)]) == [Miss(4150, 5110, 1110)]
    assert missed(saves, [first, Start(5000, "job", 9000)]) == [Miss(5250, 9000, 3900)]
    late = [save(100, 5050), save(5040, 5060)]
    assert missed(late, [Start(5000, "mount")]) == [Miss(249, 5060, 4960)]


@pytest.mark.parametrize("span", [0, 0.5, 59, 4000, 9e5, 1e9, 1e12])
def test_axes_cover_any_span_with_a_few_ticks(span):
    for axis in (charts.count_axis(span), charts.size_axis(span), charts.duration_axis(span)):
        assert axis.high >= span and axis.high > 0 and 2 <= len(axis.ticks) <= 6
    assert 1 <= len(charts.time_axis(1.7e9, 1.7e9 + span).ticks) <= 7


def test_beside_a_mount_all_three_commands_see_its_saves(report, command, node, tmp_path):
    with Run(node, "run") as run:
        run.save("step-1")
        run.sync()
        hidden = node.remote.rename(tmp_path / "away")
        run.save("step-2")
        eventually(lambda: run.states().get("step-2") == "local")
        page = report(run.dir, "--rpo", "1ms")
        assert "RPO missed" in page.texts and page.tags.count("circle.pending") == 1
        hidden.rename(node.remote)
        run.sync()
        eventually(lambda: report(run.dir).tags.count("circle.upload") == 2)
        page = report(run.dir, "--rpo", "1h")
        assert "RPO missed" not in page.text and "RPO met" in page.texts and "circle.save" in page.tags
        inputs = command("plan", run.dir, "--json")["inputs"]
        assert {inputs[name]["source"] for name in ("save_time", "interval", "bandwidth")} == {"history"}

        before = tree_of(node.dir), node.pids(), run.store.catalog.get(EPOCH)
        assert (
            command("drill", run.dir, "--scratch", tmp_path, "--json")["checkpoint"]["path"] == "run/step-2"
        )
        assert "in a ckptfs mount" in command("drill", run.dir, "--scratch", node.dir, code=2).stderr
        assert (tree_of(node.dir), node.pids(), run.store.catalog.get(EPOCH)) == before
        run.save("step-3")
        run.sync()
        assert run.states()["step-3"] == "durable" and "Last drill, " in report(run.dir).text
