"""A script trains rightly on the environment that it is given, or refuses it."""

import shutil

import pytest

import odd_envs
from harness import ROOT, assert_refused, assert_same_run, run, table, tiny, weights

OTHER_VIEWS = "Whole8 Pixels OneHot Flat Stacked Halved".split()


@pytest.fixture
def on(tmp_path):
    """Runs a script on one of odd_envs.py, into the folder of that name."""
    shutil.copy(ROOT / "tests" / "odd_envs.py", tmp_path)
    script = shutil.copy(ROOT / "ppo_cnn_task.py", tmp_path)

    def call(name, *flags):
        where = ["--env-ids", f"odd_envs:{name}-v0", "--run-dir", name, "--total-timesteps", 64]
        return run(script, *tiny(script), *where, *flags, cwd=tmp_path)

    return call


@pytest.mark.parametrize("name", ["Image", "Counted", "Direction", "Words"])
def test_a_wrapper_that_keeps_the_view_changes_nothing(on, tmp_path, name):
    for each in "Plain", name:
        result = on(each, "--observe-mission")
        assert result.code == 0, result.err
    assert_same_run(tmp_path / name, tmp_path / "Plain", logs=["metrics.csv"])


def test_a_whole_grid_of_the_views_size_trains(on, tmp_path):
    assert on("Whole7").code == 0
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "Whole7").values())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        *((name, "MiniGrid's ids") for name in OTHER_VIEWS),
        ("Symbolic", "which is not in"),
        ("Type13", "the id 13, which is not in OBJECT_TO_IDX"),
        ("State9", "the id 9, which is not in STATE_TO_IDX"),
        ("Whole7 --features onehot", "the id 3, which is not in STATE_TO_IDX"),
        *((name, "Discrete(n)") for name in ("FromOne", "Multi", "Continuous")),
    ],
)
def test_other_spaces_are_refused_in_a_line_before_any_folder_is_made(on, tmp_path, words, cause):
    result = on(*words.split())
    assert_refused(result, cause)
    assert len(result.err.splitlines()) == 1 and not (tmp_path / words.split()[0]).exists()


@pytest.mark.parametrize(
    ("name", "mean", "success"), [("Tips", 0.005, 0), ("Judge", 0, 1), ("Levels", 0.75, 0.75)]
)
def test_return_and_success(on, tmp_path, name, mean, success):
    assert on(name, "--eval-episodes", 8).code == 0
    scores = table(tmp_path / name, "evals")[["return", "success"]]
    assert scores.values.tolist() == [pytest.approx([mean, success])] * 2


def test_an_id_that_appears_later_is_refused_too(on):
    assert_refused(on("Later", "--features", "onehot"), "the id 7, which is not in COLOR_TO_IDX")


@pytest.mark.parametrize("name", ["Levels", "Drawn"])
def test_an_evaluation_needs_few_resets(task_script, monkeypatch, name):
    resets = []
    reset = odd_envs.EmptyEnv.reset
    monkeypatch.setattr(
        odd_envs.EmptyEnv, "reset", lambda *x, **y: resets.append(1) or reset(*x, **y)
    )
    envs = task_script.make_eval_envs(task_script.Args(eval_episodes=128), f"{name}-v0", "original")
    starts = [(env.reset(seed=1)[0].tobytes(), env.unwrapped.np_random_seed) for env in envs]
    assert len(set(starts)) == 4 and len(resets) < 3 * 128


def test_an_episode_that_never_ends_gets_a_message(on):
    assert_refused(
        on(
            "Plain",
            "--env-ids",
            "odd_envs:Endless-v0",
            "--eval-episodes",
            1,
            "--view-size",
            3,
            "--precision",
            "fp32",
        ),
        "time limit",
    )


def test_every_copy_that_was_played_is_closed(on, tmp_path):
    assert on("Records", "--capture-video").code == 0
    assert not list((tmp_path / "open").iterdir())


def test_a_layout_with_no_place_for_the_agent_is_drawn_again(task_script, monkeypatch):
    """With this seed, MiniGrid itself tries for ever."""
    place = task_script.place_or_give_up
    tries = []

    def counted(world, *arguments, **options):
        tries.append(getattr(world.grid, "agent_tries", 0))
        return place(world, *arguments, **options)

    monkeypatch.setattr(task_script, "place_or_give_up", counted)
    env = task_script.make_env(task_script.Args(), "BabyAI-SynthS5R2-v0")
    assert (env.reset(seed=1741)[0] == env.reset(seed=1741)[0]).all()
    assert max(tries) == 1000
