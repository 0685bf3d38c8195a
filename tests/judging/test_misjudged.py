"""What 0.1.0 wrongly set aside or called damaged is judged again. See tests/fixtures/misjudged/make.py."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from support.judging.stage import differences, lines_about, staged, tree

FIXTURE = Path(__file__).parents[1] / "fixtures/misjudged"
WRITTEN, LISTED = map(json.loads((FIXTURE / "expected.json").read_text()).get, ("written", "listed"))
TORN = "torn/step_2"
SET_ASIDE = [path for path, state in LISTED if state == "quarantined" and path != TORN]


def require_as_written(top):
    for name, written in WRITTEN.items():
        assert not differences(json.loads(json.dumps(tree(top / name))), written), name
    assert not (top / TORN).exists()


@pytest.mark.slow(on="new")
@pytest.mark.parametrize("store", ["same", "new"])
def test_the_user_is_told_how_to_bring_them_back_and_they_stay(tmp_path, store):
    with staged(tmp_path, mounted=False) as stage, tarfile.open(FIXTURE / "volume.tar.xz") as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(tmp_path)
        if store == "same":
            shutil.move(tmp_path / "store", stage.node.store)
        said = stage.node.mount().stderr
        assert set(stage.node.states("old-optimizers-deleted").values()) == {"durable"}
        assert not lines_about(TORN, said)
        for path in SET_ASIDE:
            assert any("ckptfs undelete" in line for line in lines_about(path.partition("/")[0], said)), said
            stage.node("undelete", path)
        assert not stage.remount()
        require_as_written(stage.dir)
        stage.change("prune", stage.dir, "--keep-last", "10")
        assert not stage.remount(new_store=True)
        require_as_written(stage.dir)
        stage.node("status", "--check")
