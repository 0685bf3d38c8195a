import os

from support.mounts import ckptfs, eventually
from support.stress_models import Model, write


def test_prune_pin_and_gc_beside_a_mount(node):
    model = Model()
    saves = [write(node / f"run/step-{step}", model.train()) for step in (1, 2, 3, 4)]
    node.sync()
    for rules in [], ["--keep-last", "0"]:  # SimpleTuner PR 2989
        assert "nothing was deleted" in node("prune", *rules, code=2).stderr
    ckptfs("pin", node / "run/step-1")
    with open(node / "run/step-2/model.safetensors", "r+b", buffering=0) as rewriting:
        rewriting.write(saves[1]["model.safetensors"][:8])
        table = node("prune", "run", "--keep-last", "1", "--dry-run").stdout
        assert "pinned" in table and "being saved" in table and "Would delete 1 of 4" in table
        quiet = ckptfs("prune", node / "run", "--keep-last", "1")
    assert (quiet.stdout, quiet.stderr) == ("", "")
    assert sorted(os.listdir(node / "run")) == ["step-1", "step-2", "step-4"]
    assert "Would expire run/step-3" in node("gc", "--grace", "0", "--dry-run").stdout
    assert "run/step-3" in node.json("gc", "--grace", "0")["expired"]
    elsewhere = ckptfs("gc", "--remote", node.remote, code=3)
    assert "being written by" in elsewhere.stderr
    node.umount()

    node("unpin", "run/step-1")
    pruned = ckptfs("prune", "--remote", node.remote, "--preset", "standard", "--max-size", "1kB", "--json")
    assert pruned.stdout.count('"delete"') >= 1
    quiet = ckptfs("gc", "--remote", node.remote, "--grace", "0")
    assert (quiet.stdout, quiet.stderr) == ("", "")
    ckptfs("restore", "run", node.dir.with_name("copy"), "--remote", node.remote)
    assert "step-1" not in os.listdir(node.dir.with_name("copy"))
    assert {f.name: f.read_bytes() for f in (node.dir.with_name("copy") / "step-4").iterdir()} == saves[3]


def test_the_mount_keeps_to_its_policy_and_a_denied_delete_stops_no_save(new_node, proxy):
    node = new_node(remote=proxy.url, env=proxy.env)
    node.configure('grace = 0\nmaintenance_interval = "0.5s"\n[[retention]]\nkeep_last = 1\n')
    node.mount()
    proxy.inject((403, "AccessDenied"), times=10**6, method="DELETE")
    for step in (1, 2):
        write(node / f"run/step-{step}", Model(step).train())
    eventually(lambda: os.listdir(node / "run") == ["step-2"] and "could not be deleted" in node.log, 100)
    assert "Object Lock" in node("gc", code=1).stderr
    files = write(node / "run/step-3", Model(3).train())
    node.sync()
    proxy.heal()
    eventually(lambda: sum(proxy.bucket.objects().values()) < 1.1 * sum(map(len, files.values())), 100)
    assert node.states() == {"run/step-3": "durable"}


def test_the_newest_durable_checkpoint_stays_during_an_outage(node):
    model = Model()
    write(node / "run/step-1", model.train())
    node.sync()
    node.remote.rename(away := node.remote.with_name("away"))
    for step in (2, 3):
        write(node / f"run/step-{step}", model.train())
    done = node.json("prune", "--keep-last", "1")
    away.rename(node.remote)
    assert [each["action"] for each in done["checkpoints"]] == ["keep", "delete", "keep"]
    assert done["checkpoints"][0]["kept_by"] == ["newest durable"]
