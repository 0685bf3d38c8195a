"""Settings, pure decisions, and the files in deploy/monitoring."""

import json
import re
from pathlib import Path

import pytest
from support.metrics import promtool

from ckptfs.config.settings import load_settings
from ckptfs.errors import UsageError
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.history import Save
from ckptfs_lifecycle.monitor.metrics import exposition
from ckptfs_lifecycle.monitor.objectives import TIERS, Objectives, objectives_of, tier_reached
from ckptfs_lifecycle.monitor.problems import missed_by_place
from ckptfs_lifecycle.monitor.runs import at_risk_since, upload_rate
from ckptfs_lifecycle.monitor.status import status

TOP = Path(__file__).parents[2]
DEPLOY = TOP / "deploy" / "monitoring"


@pytest.fixture
def load(tmp_path):
    return lambda **flags: load_settings(tmp_path / "config.toml", flags, {})


def test_tiers(load):
    assert objectives_of(load()) == (None, None)
    assert objectives_of(load(tier="Gold", rpo="10min")) == (600, 4 * 3600)
    assert [tier_reached(*objectives_of(load(tier=name))) for name in TIERS] == list(TIERS)
    assert tier_reached(30, 5 * 3600) == "silver" and tier_reached(3601, 1) is None


def test_addresses_and_commands(load):
    for text in (9477, ":9477", "localhost:9477"):
        assert load(metrics_address=text).metrics_address == ("127.0.0.1", 9477)
    assert load(metrics_address="[::1]:9477").metrics_address == ("::1", 9477)
    assert load(hook="notify 'a b' $HOME").hook == ("notify", "a b", "$HOME")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tier", "diamond"),
        ("rpo", "0"),
        ("metrics_address", "70000"),
        ("metrics_address", "true"),
        ("metrics_file", "ckptfs.prom"),
        ("hook", "notify | tee"),
        ("hook", "./notify"),
        ("hook", "notify 'open"),
        ("hook", ["notify", 3]),
        ("log_format", "xml"),
    ],
)
def test_a_bad_value_is_refused_by_name(load, name, value):
    with pytest.raises(UsageError, match=name.replace("_", "-")):
        load(**{name: value})


def test_a_pause_is_no_work_but_a_restart_in_an_outage_forgives_none():
    assert at_risk_since(100, first=9000, starts=[50, 8900]) == 8900
    assert at_risk_since(100, first=200, starts=[50, 8900]) == 100
    assert at_risk_since(None, first=200, starts=[50]) == 200


def test_the_upload_rate_joins_saves_that_queued_and_passes_over_an_outage():
    def rate(*spans):
        return upload_rate(Save(0, "", "", 0, 100, None, *span, True, 0) for span in spans)

    assert rate((0, 10), (1, 20), (2, 30)) == 10
    assert rate((0, 10), (100, 900), (1000, 1010)) == 10
    assert rate((0, None)) is None


def test_a_primary_inside_the_store_needs_a_replica_that_keeps_up():
    def missed(*lags):
        return [p.kind for p in missed_by_place(Objectives(60, 600), [{"lag": lag} for lag in lags])]

    assert (missed(None), missed(61), missed(61, 0)) == (["rpo", "rto"], ["rpo"], [])


def test_the_alerts_fire_when_they_should():
    promtool("check", "rules", DEPLOY / "alerts.yml")
    promtool("test", "rules", DEPLOY / "alerts.test.yml")


def test_the_dashboard_parses_and_every_name_in_use_is_a_metric(tmp_path):
    with Store(tmp_path / "store", create=True) as store:
        exported = set(re.findall(r"# TYPE (\w+)", exposition(status(store)).decode()))
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "queries.yml")
    for name in ("alerts.yml", "dashboard.json"):
        assert set() < set(re.findall(r"ckptfs_\w+", (DEPLOY / name).read_text())) <= exported
    documented = set(re.findall(r"`(\w+)[`{]", (TOP / "docs/reference/monitoring.md").read_text()))
    assert {name.removeprefix("ckptfs_") for name in exported} <= documented
