"""What a run writes and prints, and that a folder of format 1 keeps opening."""

import hashlib
import json
import shutil
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_gnn_domain
from harness import (
    FORMAT_1,
    assert_refused,
    assert_same_run,
    config,
    on_all_four,
    resume,
    scalars,
    table,
    train,
)
from madeup import report

EDITED = [
    "--resume-edited",
    "--total-timesteps",
]  # those releases reused outputs, as the recipe does


@on_all_four
def test_config_and_the_copy_of_the_script(script, finished_run):
    config, source = json.loads((finished_run / "config.json").read_text()), Path(script.__file__)
    assert (
        config["format"] == 1 and source.stem == f"ppo_{config['encoder']}_{config['experiment']}"
    )
    assert config["parameters"] == {"cnn": 467_896, "gnn": 458_040}[script.ENCODER]
    assert (
        config["args"].keys() == asdict(script.Args()).keys() and config["args"]["num_steps"] == 16
    )
    assert config["device"] == "cpu" and config["precision"] in ("fp32", "bf16")
    assert config["versions"]["torch"] == metadata.version("torch")
    assert (finished_run / source.name).read_bytes() == source.read_bytes()
    assert config["script_sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()


def test_columns(finished_run):
    assert (
        list(table(finished_run, "episodes")) == "step phase env_id switched return length".split()
    )
    assert (
        list(table(finished_run, "evals")) == "step env_id domain episodes return success".split()
    )


def test_tensorboard_agrees_with_the_csv_files(finished_run):
    shown, episodes = scalars(finished_run), table(finished_run, "episodes")
    assert {
        "charts/SPS",
        "charts/learning_rate",
        "losses/value_loss",
        "losses/explained_variance",
    } <= shown.keys()
    for column in "return", "length":
        means = episodes[column].groupby((episodes["step"] + 31) // 32 * 32).mean()
        assert dict(shown[f"charts/episodic_{column}"]) == pytest.approx(means.to_dict(), abs=1e-5)
    for (env_id, domain), rows in table(finished_run, "evals").groupby(["env_id", "domain"]):
        expected = rows.set_index("step")["return"].to_dict()
        assert dict(shown[f"eval/{env_id}/{domain}/return"]) == pytest.approx(expected)
    assert EventAccumulator(str(finished_run)).Reload().Tags()["tensors"] == [
        "hyperparameters/text_summary"
    ]


def test_the_bar_does_not_flood_a_log_and_the_folder_comes_last(script, tmp_path):
    result = train(script, tmp_path, "--num-steps", 4)  # 24 rollouts
    assert "192/192" in result.err and "return " in result.err and result.err.count("/192") <= 6
    assert result.out.endswith(f"run folder: {tmp_path}\n")


def test_a_format_1_agent_loads_and_scores_as_it_did():
    agent = ppo_gnn_domain.load_agent(FORMAT_1)
    args = agent.args
    for domain, logged in zip(
        ppo_gnn_domain.DOMAINS, table(FORMAT_1, "evals")["return"][-3:], strict=True
    ):
        envs = ppo_gnn_domain.make_eval_envs(args, args.env_id, domain)
        returns = [x["episode"]["r"] for x in ppo_gnn_domain.play(agent, envs, args.seed)]
        assert sum(returns) / len(returns) == pytest.approx(logged)


def test_a_format_1_run_is_analysed_and_extended(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "runs" / "old")
    scores = report(tmp_path / "runs").scores.set_index("metric")["value"]
    assert scores["final_return"] == pytest.approx(table(FORMAT_1, "evals")["return"].iloc[-3])
    assert_refused(resume(ppo_gnn_domain, folder, "--total-timesteps", 768), "--resume-edited")
    assert resume(ppo_gnn_domain, folder, *EDITED, 768).code == 0
    assert (
        (folder / "episodes.csv").read_bytes().startswith((FORMAT_1 / "episodes.csv").read_bytes())
    )
    assert [step for step, _ in scalars(folder)["losses/entropy"]] == list(range(128, 769, 128))
    assert "final_return" in set(report(tmp_path / "runs").scores["metric"])


@pytest.mark.skipif(torch.__version__ < "2.11", reason="the script in the folder needs torch 2.11")
def test_a_format_1_run_goes_on_as_its_own_script_would_take_it(make, tmp_path):
    then, now = (shutil.copytree(FORMAT_1, tmp_path / name) for name in ("then", "now"))
    assert resume(then / "ppo_gnn_domain.py", then, "--total-timesteps", 768).code == 0
    assert resume(make("reuse", "ppo_gnn_domain"), now, *EDITED, 768).code == 0
    assert_same_run(tmp_path / "now", tmp_path / "then", logs=["episodes.csv", "evals.csv"])
    assert config(tmp_path / "now")["args"]["norm_adv"] is True


def test_a_folder_with_format_1s_optional_files_opens_whole(make, tmp_path):
    """It was written at commit 9d0feb1, with held-out tasks and metrics."""
    old = FORMAT_1.with_name("format1_optional")
    then, now = (shutil.copytree(old, tmp_path / name / "run") for name in ("then", "now"))
    assert resume(then / "ppo_gnn_domain.py", then, "--total-timesteps", 192).code == 0
    assert resume(make("reuse", "ppo_gnn_domain"), now, *EDITED, 192).code == 0
    assert_same_run(now, then, logs=["episodes.csv", "evals.csv", "heldout.csv", "metrics.csv"])
    assert {"heldout_return", "dormant"} <= set(report(now).scores["metric"])
