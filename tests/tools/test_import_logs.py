"""Other libraries' logs become arms, as training returns."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from minigrid.wrappers import ImgObsWrapper
from torch.utils.tensorboard import SummaryWriter

import analyze
import import_logs
from harness import table
from madeup import domain_run, drawn, report, task_run

MONITOR = '#{"t_start": 1.5, "env_id": null}\nr,l,t\n0.25,10,0.1\n0.75,20,0.2\n1.0,28,0.3\n'


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*words):
        flags = "--name other --env-id Env --phase-steps 30".split()
        monkeypatch.setattr(sys, "argv", ["import_logs.py", *flags, *map(str, words)])
        import_logs.main()
        return table(tmp_path / "runs" / "Env__other__1", "evals")

    return call


def test_what_stable_baselines3_itself_writes(command):
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.env_util import make_vec_env

    def make_env():
        return ImgObsWrapper(gym.make("MiniGrid-GoToObject-6x6-N2-v0"))

    seen = []

    def watch(names, _):
        steps = names["self"].num_timesteps
        seen.extend((steps, x["episode"]["r"]) for x in names["infos"] if "episode" in x)
        return True

    envs = make_vec_env(make_env, 3, seed=0, monitor_dir="monitors")
    model = sb3.PPO("MlpPolicy", envs, n_steps=100, batch_size=100, n_epochs=1, tensorboard_log=".")
    model.learn(900, watch)
    rows = command("monitors", "--phase-steps", 300)
    for end, count, mean in rows[["step", "episodes", "return"]].values:
        returns = [value for step, value in seen if end - 300 < step <= end]
        assert (count, mean) == (len(returns), pytest.approx(np.mean(returns), abs=1e-5))
    assert rows["step"].tolist() == [300, 600, 900] and rows["return"].any()

    with pytest.raises(SystemExit, match="--tag from .*rollout/ep_rew_mean"):
        command("PPO_1", "--seeds", 2)


def test_every_event_counts(command):
    with SummaryWriter("events") as writer:
        for i in range(12_000):  # two episodes end on each step, as with several copies
            writer.add_scalar("charts/episodic_return", i % 2, i // 2 + 1)
    rows = command("events", "--phase-steps", 3000)
    assert rows[["step", "episodes", "return"]].values.tolist() == [
        [3000, 6000, 0.5],
        [6000, 6000, 0.5],
    ]


@pytest.mark.parametrize(
    "text",
    [
        MONITOR,
        "\ufeff" + MONITOR.replace("\n", "\r\n"),
        MONITOR.translate({44: ";", 46: ","}),
        'r,l,t\n"0,25",10,"0,1"\n"0,75",20,"0,2"\n1,28,"0,3"\n',
        '"#{""t_start"": 1.5}"\n"r","l","t"\n"0.25","10","1"\n"0.75","20","2"\n"1","28","3"\n',
        "T, L, R\n1, 10, 0.25\n,,\n2, 20, 0.75\n3, 28, 1\n",
    ],
)
def test_a_monitor_file_as_people_save_it(command, tmp_path, text):
    (tmp_path / "Monitor.CSV").write_bytes(text.encode())
    assert command("Monitor.CSV")[["step", "return"]].values.tolist() == [[30, 0.5], [60, 1]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MONITOR + "0.5,1", "episode 4 is cut short"),
        (MONITOR + "0,5,1,7", "Expected 3 fields"),
        (MONITOR + '0.5,"1,000",7', "thousands"),
        (MONITOR + "0.5,1,0.1", "go backwards"),
        (MONITOR + MONITOR, "thousands|not all numbers"),
        ("a,b\n1,2\n", "no monitor"),
        ("r,l,t\n", "fewer"),
    ],
)
def test_a_bad_log_is_named_and_nothing_is_written(command, tmp_path, text, cause):
    (tmp_path / "good.csv").write_text(MONITOR)
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(SystemExit, match=f"bad.csv.*({cause})"):
        command("good.csv", "bad.csv")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("experiment", ["domain", "task"])
def test_they_are_drawn_beside_ours_and_get_no_verdict(command, tmp_path, experiment):
    (tmp_path / "monitor.csv").write_text(MONITOR)
    command("monitor.csv", "monitor.csv", "--experiment", experiment)
    for seed in 1, 2:
        if experiment == "domain":
            domain_run(tmp_path / "runs", "ours", seed, [[0, 0.1, seed / 10]] * 3)
        else:
            task_run(tmp_path / "runs", "ours", seed, {"Env": [0, 0.1, seed / 10]})

    result = report(tmp_path / "runs", "--label", "other=SB3")
    assert result.comparisons["verdict"].isna().all() and "**0." not in result.text
    assert "SB3 (training returns) and ours get no verdict: one has training" in result.text
    figure = drawn(tmp_path / "runs")[f"{experiment}s"]
    assert "other (training returns)" in figure.legends[0].get_texts()[0].get_text()
    assert figure.axes[0].lines[0].get_ydata().tolist() == [0.5, 1]
    with pytest.raises(SystemExit, match="never overwritten"):
        command("monitor.csv")


def write_events(points, **options):
    with SummaryWriter("events") as writer:
        for step, value in points:
            writer.add_scalar("charts/episodic_return", value, step, **options)


@pytest.mark.parametrize(("start", "expected"), [(10, [0.25, 0.25]), (40, [0.75, 0.25])])
def test_a_later_attempt_replaces_the_steps_that_it_goes_back_to(command, start, expected):
    write_events((step, 0.75) for step in range(10, 121, 10))
    write_events((step, 0.25) for step in range(start, 61, 10))
    assert command("events")["return"].tolist() == expected


def test_scalars_that_are_tensors_and_a_log_with_gaps_are_scored(command, tmp_path):
    write_events([(70, 0.25), (100, np.nan), (170, 0.5), (215, 1)], new_style=True)
    assert command("events")["return"].tolist() == [0.25] * 3 + [0.5] * 3 + [1]
    scores = analyze.scores(tmp_path / "runs").set_index("metric")["value"]
    assert scores[["final_return", "late_return", "area"]].tolist() == pytest.approx(
        [1, 2 / 3, 3.25 / 7]
    )


def write_monitor(path, episodes, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text("r,l,t\n" + "".join(f"{value},10,{i}\n" for i in range(episodes)))


@pytest.mark.parametrize(("other", "steps"), [("1.monitor.csv", 150), ("eval.monitor.csv", 120)])
def test_only_the_steps_that_were_trained_count(command, tmp_path, other, steps):
    write_monitor(tmp_path / "logs" / "0.monitor.csv", 12, 0.5)
    write_monitor(tmp_path / "logs" / other, 3, 1)
    rows = command("logs")
    assert rows["step"].max() == steps and 10 * rows["episodes"].sum() == steps


def test_a_seed_that_fails_inside_a_long_episode_stays_in_its_arm(command, tmp_path, capsys):
    for name in "ab":
        write_monitor(tmp_path / name / "monitor.csv", 12, 0.96)
    (tmp_path / "failed.csv").write_text("r,l,t\n0,50,1\n0,50,2\n")
    command("a", "b", "failed.csv")
    finals = analyze.scores(tmp_path / "runs").query("metric == 'final_return'")
    assert finals.groupby("arm")["value"].mean().tolist() == [pytest.approx(0.64)]
    printed = capsys.readouterr().out
    assert "up to step 90" in printed and "dropped 3 later points of a" in printed


def test_a_tag_gives_the_curve_that_was_asked_for(command, tmp_path, capsys):
    write_events((step, 0.75) for step in range(10, 61, 10))
    write_monitor(tmp_path / "events" / "monitor.csv", 6, 0.25)
    assert set(command("events", "--tag", "charts/episodic_return")["return"]) == {0.75}
    assert "left out monitor.csv" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="no TensorBoard events for --tag"):
        command("events/monitor.csv", "--tag", "charts/episodic_return", "--seeds", 2)


def test_monitors_that_may_be_of_two_kinds_are_refused_by_name(command, tmp_path):
    for name in "monitor.csv", "probe.monitor.csv":
        write_monitor(tmp_path / "logs" / name, 12, 0.5)
    with pytest.raises(SystemExit, match="monitor.csv and probe.monitor.csv"):
        command("logs")


def test_an_id_is_spelled_as_in_training(task_script, tmp_path):
    given = "MiniGrid-Empty-8x8@size=5@agent_start_pos=(2,3)"
    (tmp_path / "monitor.csv").write_text(MONITOR)
    args = import_logs.Args([tmp_path / "monitor.csv"], "x", given, phase_steps=30, out=tmp_path)
    import_logs.convert(args)
    trained = task_script.full_env_id(task_script.Args(), given)
    assert set(analyze.scores(tmp_path)["env_id"]) == {trained}
