"""The published results are what their zips give, and each claim is judged as is fixed."""

import re
import shutil
from unittest import mock

import pandas as pd
import pytest
from scipy import stats

import analyze
import claims
import publish
from harness import ROOT
from madeup import domain_run, report, task_run
from sweep.suites import ENVS

RESULTS = ROOT / "docs" / "results"
PAGE = "Before.\n\n<!-- claims of graphs, retraining -->\n\n| old |\n\nAfter.\n"


def run_publish(results):
    with (
        mock.patch("sys.argv", ["publish.py", "--results", str(results)]),
        mock.patch.object(analyze, "draw", return_value={}),
        mock.patch.object(publish.pictures, "draw"),
    ):
        publish.main()
    return pd.read_csv(results / "claims.csv")


@pytest.fixture
def study(tmp_path):
    """Packs the runs that a test made in tmp_path/runs as a suite, and publishes."""

    def call(suite):
        pack = tmp_path / "results" / suite / "runs.zip"
        pack.parent.mkdir(parents=True)
        report(tmp_path / "runs", "--pack", pack)
        (tmp_path / "results.md").write_text(PAGE)
        return run_publish(tmp_path / "results").query("suite == @suite")

    return call


def flat_run(root, name, seed, original, switched=0, env="door", **flags):
    scores = [[original] * 7, [switched] * 7, [0] * 7]
    domain_run(root / "runs", name, seed, scores, env_id=ENVS[env], **flags)


def test_the_committed_files_are_those_of_the_zips(tmp_path):
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    assert run_publish(docs / "results")["estimate"].notna().any()
    for made in (docs / "results").rglob("*.csv"):
        committed = RESULTS / made.relative_to(docs / "results")
        pd.testing.assert_frame_equal(pd.read_csv(made), pd.read_csv(committed), rtol=1e-6)

    pages = ""
    for page in docs.glob("*.md"):
        pages += page.read_text(encoding="utf-8")
        assert page.read_bytes() == (ROOT / "docs" / page.name).read_bytes()
    assert set(re.findall(r"<!-- table of (.*) -->", pages)) == set(publish.tables.MAKERS)
    assert all(f"`{path.parent.name}`" in pages for path in RESULTS.glob("*/runs.zip"))


def test_each_readout_is_held_against_its_own_baseline(tmp_path, study):
    levels = {"king-flatten": 0.5, "none-flatten": 0.51, "king-mean": 0.9, "none-mean": 0.7}
    for name, level in levels.items():
        for seed in range(1, 11):
            flat_run(tmp_path, name, seed, level + seed / 1000)
    rows = study("graphs")
    assert rows["estimate"].tolist() == pytest.approx([-0.01, 0.2])
    assert rows["verdict"].tolist() == ["differs", "differs"]
    assert rows["holds"].tolist() == ["no", "yes"]

    page = (tmp_path / "results.md").read_text()
    assert "none-flatten 0.516, none-mean 0.706 | **no** on GoToDoor; **yes** on" in page
    assert page.startswith("Before.") and page.endswith("|\n\nAfter.\n") and "old |" not in page


def test_a_claim_has_no_figures_until_its_last_seed_is_in(tmp_path, study):
    for seed in range(1, 6):
        flat_run(tmp_path, "ppo_gnn_domain", seed, 0.9, seed / 100, "empty")
    for seed in range(1, 5):
        flat_run(tmp_path, "ppo_cnn_domain", seed, 0.9, seed / 100, "empty")
    gnn, cnn = study("retraining").itertuples()
    assert (gnn.estimate, gnn.verdict, gnn.holds) == (pytest.approx(0.87), "differs", "no")
    assert (cnn.seeds, cnn.verdict, cnn.holds) == (4, "not run", "open") and pd.isna(cnn.estimate)
    assert "| 4 of 5 seeds |" in (page := (tmp_path / "results.md").read_text())
    assert "it scores 0.90 there and 0.03 in the second | **no** |" in page


def test_each_runs_episodes_are_counted(tmp_path, study):
    episodes = [(10, 0, 0.5), (10, 1, 0.5), (170, 0, 0)]
    flat_run(tmp_path, "ppo_cnn_domain", 2, 0.9, episodes=episodes)
    study("sb3")
    counts = pd.read_csv(tmp_path / "results" / "sb3" / "episode_counts.csv")
    assert counts.to_numpy().tolist() == [["CNN", 2, ENVS["door"], 3]]


def test_a_claim_about_spread_compares_the_sds(tmp_path, study):
    for name, step in {"ppo_cnn_task": 0.02, "ppo_gnn_task": 0.002}.items():
        for seed in range(1, 21):
            level = 0.5 + step * (seed - 10.5)
            task_run(tmp_path / "runs", name, seed, {"A": [level] * 7, "B": [level] * 7})
    row = study("paper").set_index("claim").loc["The GNN varies less between runs"]
    assert (row["estimate"], row["verdict"], row["holds"]) == (
        pytest.approx(-0.018 * 5.91608),
        "differs",
        "yes",
    )


@pytest.mark.parametrize(
    ("seed", "script", "cause"), [(6, "a", "seed 6 of retraining"), (2, "b", "not an arm of")]
)
def test_runs_outside_the_design_are_refused(tmp_path, study, seed, script, cause):
    flat_run(tmp_path, "ppo_gnn_domain", 1, 0.9, env="empty")
    flat_run(tmp_path, "ppo_gnn_domain", seed, 0.9, env="empty", script=script)
    with pytest.raises(SystemExit, match=cause):
        study("retraining")
    assert not list((tmp_path / "results").rglob("*.csv"))
    assert (tmp_path / "results.md").read_text() == PAGE


@pytest.mark.parametrize(
    ("centre", "seeds", "verdict"),
    [(0.251, 20, "equivalent"), (0.251, 10, "undecided"), (0.29, 20, "differs")],
)
def test_a_level_is_judged_by_the_reports_rule(centre, seeds, verdict):
    values = pd.Series([centre + 0.01 * (k % 5 - 2) for k in range(seeds)])
    found = claims.against_a_level(values, 0.25)
    interval = stats.ttest_1samp(values - 0.25, 0).confidence_interval()
    assert (found["ci_low"], found["ci_high"]) == pytest.approx(interval)
    assert found["verdict"] == verdict
