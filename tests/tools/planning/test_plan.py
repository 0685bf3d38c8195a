import math
import re
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ckptfs_api
from ckptfs.config.retention import make_policy
from ckptfs.config.settings import Settings
from ckptfs.errors import UsageError
from ckptfs.text.units import DAY, HOUR
from ckptfs_lifecycle.checkpoints import job_history
from ckptfs_lifecycle.checkpoints.history import Save
from ckptfs_lifecycle.checkpoints.job_history import Start
from ckptfs_lifecycle.checkpoints.policy import Candidate, plan_prune
from ckptfs_lifecycle.monitor.objectives import Objectives
from ckptfs_lifecycle.tools.plan import measurements
from ckptfs_lifecycle.tools.plan.inputs import INPUTS, combine, parse_given
from ckptfs_lifecycle.tools.plan.plan import make_plan, summary
from ckptfs_lifecycle.tools.plan.retained import retained

JOB = "--gpus 256 --gpu-price 3.50 --mtbf 8h --restart 10min --parameters 70B --disk-speed 20GB/s"


@pytest.fixture
def figures(command):
    return lambda line: {
        n: f["value"] for n, f in command("plan", "--json", *line.split())["figures"].items()
    }


def test_the_three_known_figures(figures):
    assert figures("--gpus 256 --gpu-price 3.50")["cost_per_hour"] == 896
    stalled = figures("--gpus 512 --gpu-price $2 --save-time 10min --interval 1h")
    assert round(stalled["stalls_per_day"], -2) == 4100
    assert round(figures("--standby-gpus 8 --standby-price 6.69")["hot_per_month"], -3) == 39_000


@pytest.mark.parametrize(("save", "mtbf"), [(10, 86400), (300, 8 * 3600), (600, 3600)])
def test_dalys_interval_minimises_the_exact_expected_time(figures, save, mtbf):
    found = figures(f"--save-time {save} --mtbf {mtbf}")
    exact = min(range(10, 10_000), key=lambda work: math.expm1((work + save) / mtbf) / work)
    assert found["daly"] == pytest.approx(exact, rel=0.01)
    assert found["young"] == math.sqrt(2 * save * mtbf)
    assert figures(f"--save-time {3 * mtbf} --mtbf {mtbf}")["daly"] == mtbf


@pytest.mark.parametrize(
    "more",
    [
        "--round-optimizer-after 2d",
        "--bandwidth 2GB/s --ratio 0.6 --keep-last 3",
        "--interval 20min",
        "--nodes 4 --bandwidth 1GB/s",
    ],
)
def test_each_formula_that_is_shown_gives_the_figure_beside_it(command, more):
    plan = command("plan", "--json", *JOB.split(), *more.split())
    names = {name: each["value"] for name, each in (plan["inputs"] | plan["figures"]).items()}
    names |= {"sqrt": math.sqrt, "ceil": math.ceil, "GB": 1e9}
    signs = str.maketrans({"\u00d7": "*", "√": "sqrt", "²": "**2", "⌈": "ceil(", "⌉": ")", "≤": "<="})
    shown = {n: f for n, f in plan["figures"].items() if not re.match("the best|what policy", f["formula"])}
    assert len(shown) > 15
    for name, figure in shown.items():
        assert eval(figure["formula"].translate(signs), names) == pytest.approx(figure["value"]), name


def test_uploads_outages_storage_and_tiers(command, figures):
    base = (
        "--size 100GB --ratio 0.5 --save-time 20s --interval 10min --restart 20min --outage 2h --keep-last 4"
    )
    fast = figures(f"{base} --bandwidth 500MB/s --grace 0 --copies 2")
    assert (fast["keeps_up"], fast["rpo"], fast["rto"], fast["tier"]) == (True, 720, 1300, "gold")
    assert (fast["outage_disk"], fast["kept"], fast["stored"]) == (14 * 100e9, 4, 200e9)
    assert fast["storage_per_month"] == pytest.approx(2 * 200 * 0.023)
    assert (fast["hot_rto"], fast["warm_rto"]) == (50, 1220)
    slow = figures(f"{base} --bandwidth 25MB/s")
    assert (slow["keeps_up"], slow["catch_up_time"], slow["tier"]) == (False, None, "none")
    said = command("plan", *base.split(), "--bandwidth", "25MB/s", "--tier", "gold").stdout
    assert "Uploads do not keep up" in said and "misses the RPO" in said and "meets the RTO" in said
    assert "No interval meets the RPO" in said
    said = command("plan", *base.split(), "--bandwidth", "500MB/s", "--rpo", "5min").stdout
    assert "save at least every 3 min." in said and "That meets --tier gold (lose at most 15 min" in said


def test_nodes_each_move_a_share(command, figures):
    base = "--size 800GB --disk-speed 2GB/s --bandwidth 1GB/s --interval 20min --restart 1min"
    one, eight = figures(base), figures(f"{base} --nodes 8")
    for name in ("save_time", "upload_time", "restore_time", "bandwidth_needed"):
        assert eight[name] == pytest.approx(one[name] / 8)
    assert (eight["shard"], eight["total_bandwidth"], eight["outage_disk"]) == (100e9, 8e9, 14 * 100e9)
    assert (eight["stored"], eight["warm_per_month"]) == (one["stored"], 8 * one["warm_per_month"])
    assert figures(f"{base} --nodes 1").items() >= one.items()
    assert "--nodes" not in command("plan", *base.split()).stdout
    assert "above zero" in command("plan", *base.split(), "--nodes", "0", code=2).stderr
    words = base.replace("--", "").replace("-", "_").split()
    assert ckptfs_api.plan(nodes=8, **dict(zip(words[::2], words[1::2], strict=True))) == eight
    with pytest.raises(UsageError, match="Did you mean nodes"):
        ckptfs_api.plan(node=8)


def test_what_cannot_be_known_is_asked_for(command):
    plan = command("plan", "--json", "--gpus", "8", "--parameters", "7B")
    assert plan["figures"]["size"]["value"] == 98e9 and "56 GB" in plan["notes"][-1]
    assert plan["missing"]["cost_per_hour"] == ["--gpu-price"] and "tier" not in plan["figures"]
    assert plan["inputs"]["bytes_per_parameter"]["source"] == "assumed"


@pytest.mark.parametrize(
    "rules",
    [
        {"preset": "standard"},
        {"keep_last": 5, "keep_hourly": 30},
        {"keep_daily": 10, "keep_monthly": "all"},
        {"keep_within": "6h", "keep_every": 2500},
        {"keep_last": "all", "max_size": "17kB"},
    ],
)
@pytest.mark.parametrize("interval", [0.4 * HOUR, 5 * HOUR, 2 * DAY])
def test_the_count_kept_is_what_prune_would_keep(rules, interval):
    policy, saves = make_policy(rules), int(50 * DAY / interval)
    now = datetime(2023, 4, 30, 23, 59, 59, tzinfo=UTC).timestamp()  # a Sunday
    run = [Candidate(str(n), 100 * n, now - (saves - n) * interval, 1000) for n in range(1, saves + 1)]
    kept = sum(bool(verdict.kept_by) for verdict in plan_prune(run, policy, now, UTC))
    assert retained(policy, saves, interval, 1000, 100) == kept


def test_inputs_come_from_the_store_unless_given(command, volume, tmp_path):
    (volume.path / "config.toml").write_text("[[retention]]\nkeep_last = 2\n")
    drill = command("drill", "--store", volume.path, "--scratch", tmp_path, "--json")
    with volume.store() as store:
        job_history.record_end(store, job_history.record_start(store, "job"), 1)
        job_history.record_start(store, "job")
    plan = command("plan", "--store", volume.path, "--json", "--interval", "1h")
    sources = {name: each["source"] for name, each in plan["inputs"].items()}
    assert {sources[name] for name in ("size", "ratio", "mtbf", "restart", "restore_time")} == {"history"}
    assert (sources["interval"], sources["copies"], sources["outage"]) == ("given", "config", "assumed")
    assert plan["inputs"]["size"]["value"] == len(volume.files["run/step-30.safetensors"])
    assert plan["inputs"]["restore_time"]["value"] == drill["seconds"]
    assert (plan["run"], plan["policy"]["source"], plan["figures"]["kept"]["value"]) == ("run", "config", 2)
    larger = command("plan", "--store", volume.path, "--json", "--size", "1TB", "--interval", "1h")
    assert larger["inputs"]["size"]["source"] == "given" and "restore_time" not in larger["inputs"]
    assert (
        "size"
        not in command("plan", "--store", volume.path, "--json", "--no-history", "--gpus", "1")["inputs"]
    )


def test_saves_are_measured_by_step_and_an_outage_does_not_count():
    def save(step, whole_at, upload):
        return Save(0, "run", "p", step, 1000, whole_at - 2, whole_at, whole_at + upload, True, 0)

    twice = [(100, 600, 5), (100, 602, 5), (200, 1200, 900), (200, 1202, 900), (300, 1800, 5), (300, 1802, 5)]
    found = {name: value.number for name, value in measurements.from_saves([save(*s) for s in twice], 0.5)}
    expected = {"size": 2000, "save_time": 4, "disk_speed": 500, "interval": 600, "steps_per_save": 100}
    assert found == expected | {"bandwidth": 100}


def test_failures_are_counted_from_jobs_or_else_mounts():
    def measured(*starts):
        return {name: value.number for name, value in measurements.from_starts(starts, 1000)}

    assert measured(Start(0, "job", 400, 0), Start(500, "job")) == {}
    assert measured(Start(0, "job", 400, 137), Start(500, "job")) == {"mtbf": 900, "restart": 100}
    assert measured(Start(0, "job"), Start(600, "mount"), Start(601, "job", 701, 0)) == {"mtbf": 700}
    assert measured(Start(0, "mount"), Start(300, "mount"), Start(900, "mount")) == {"mtbf": 500}


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(
    st.dictionaries(
        st.sampled_from(list(INPUTS)), st.sampled_from(["0", "0.001", "1", "9e8", "9e18"]), max_size=9
    )
)
def test_extreme_figures_give_a_plan_or_a_sentence(texts):
    usual = {"gpus": "8", "gpu_price": "2", "mtbf": "8h", "restart": "1m", "bandwidth": "1GB"}
    usual |= {} if "parameters" in texts else {"size": "1GB"}
    with suppress(UsageError):
        inputs = combine(parse_given(usual | texts), measurements.from_settings(Settings()))
        plan = make_plan(inputs, make_policy({"preset": "standard"}), Objectives(900, 3600))
        assert not plan.missing and len(summary(plan)) == 4
        assert all(isinstance(each.value, str) or each.value >= 0 for each in plan.figures.values())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "nothing to plan from"),
        ("--gpus 0", "--gpus: '0' is too small"),
        ("--gpu-price nan", "not a number"),
        ("--gpu-price=-1", "not a number"),
        ("--mtbf soon", "not a duration"),
        ("--duration 1e30", "too large"),
        ("--parameters many", "such as 350M"),
        ("--size 1TB --parameters 7B", "only one"),
        ("--save-time 2h --interval 1h", "longer than the interval"),
        ("--gpus 8 --keep-last x", "not a count"),
    ],
)
def test_bad_input_gets_a_sentence(command, line, words):
    assert words in command("plan", *line.split(), code=2).stderr


def test_rounding_makes_the_old_checkpoints_smaller(command, figures):
    base = "--size 100GB --ratio 0.7 --interval 1h --keep-last 30 --grace 0"
    assert "rounded" not in figures(base)
    moments = figures(f"{base} --round-optimizer-after 9h")
    assert (moments["kept"], moments["rounded"]) == (30, 20)
    assert moments["stored"] == pytest.approx((10 + 20 * 0.491) * 70e9)
    assert figures(f"{base} --round-optimizer-after 0 --round-masters")["stored"] < 11 * 70e9
    assert figures(f"{base} --round-optimizer-after 0 --rounded-share 0.5")["stored"] == pytest.approx(
        16 * 70e9
    )
    said = command("plan", *base.split(), "--round-optimizer-after", "9h", "--round-masters").stdout
    assert "round-optimizer-after 9 h, round-masters" in said
