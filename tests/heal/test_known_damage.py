"""What one store has found damaged, the next does not resume from."""

import json
import shutil

import pytest
from support.mounts import ckptfs
from support.runs import Run
from support.volumes import flip


@pytest.fixture
def spoiled(node):
    """A remote in which `verify` has found the last two of three checkpoints bad, and a sound copy."""
    with Run(node, "run") as run:
        packs = []
        for step in (1, 2, 3):
            older = set(node.remote.glob("packs/*"))
            run.save(f"step_{step}")
            run.write("latest", f"step_{step}".encode())
            run.sync()
            packs.append(max(set(node.remote.glob("packs/*")) - older, key=lambda path: path.stat().st_size))
        shutil.copytree(node.remote, sound := node.remote.with_name("sound"))
        for pack in packs[1:]:
            flip(pack, pack.stat().st_size // 3)
        node("verify", "--read-data", code=1)
        assert run.heal() == "", "the hot files are good copies"
        shutil.copytree(node.remote, node.remote.with_name("spoiled"))
    return node.remote.with_name("spoiled"), sound


def test_a_new_store_sets_it_aside_before_any_read(spoiled, new_node):
    other = new_node(spoiled[0])
    said = other.mount("--takeover").stderr
    assert all(f"Set aside run/step_{step}: a file in it is damaged" in said for step in (2, 3))
    files = Run(other, "run").files()
    assert files.pop("latest") == b"step_1" and {name[:6] for name in files} == {"step_1"}


def test_it_stays_if_a_replica_has_it(spoiled, new_node):
    other = new_node(spoiled[0])
    assert "Set aside" not in other.mount("--read-only", "--remote", spoiled[1]).stderr
    assert len(Run(other, "run").files()) == 7


def test_a_pointer_with_no_good_copy_is_written_again(node):
    node.pause("mover")
    run = Run(node, "run")
    run.save("step_1")
    run.write("latest", b"step_1")
    node.kill()
    next(hot for hot in (node.store / "hot").iterdir() if hot.read_bytes() == b"step_1").unlink()
    assert "Pointed run/latest to run/step_1" in node.mount().stderr
    assert (run / "latest").read_bytes() == b"step_1"


def test_the_remote_alone_does_not_offer_what_is_known_to_be_lost(spoiled):
    assert ckptfs("latest", "run", "--remote", spoiled[0]).stdout == "run/step_1\n"
    listed = json.loads(ckptfs("ls", "--json", "--remote", spoiled[0]).stdout)
    assert [checkpoint["state"] for checkpoint in listed] == ["durable", "damaged", "damaged"]
    assert ckptfs("latest", "run", "--remote", spoiled[0], "--remote", spoiled[1]).stdout == "run/step_3\n"
