"""Games that are not built on MiniGrid need no change to a script's support."""

import re

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import analyze
import recipe
from faults import at, kill
from harness import ROOT, assert_refused, assert_same_run, resume, run, table, tiny, train

minatar = pytest.importorskip("minatar")
GAMES = [f"MinAtar/{x}-v0" for x in "Breakout Asterix Freeway Seaquest SpaceInvaders".split()]
SHORT = [f"{game}@max_episode_steps=12" for game in GAMES]
SUPPORT = "# The algorithm ends here"


def test_the_support_knows_minigrid_in_one_section_and_the_recipe_leaves_it_alone():
    source = (ROOT / "ppo_cnn_task.py").read_text()
    rest = re.sub("PACKAGES = .*", "", source.partition("# ==== Evaluation")[2])
    assert rest and not re.search(r"(?i)minigrid|babyai|_TO_IDX|\bgrid|\bworld|mission", rest)

    variant = recipe.apply("minatar", ROOT / "ppo_cnn_task.py")
    theirs, ours = (re.sub("CHECKSUM = .*", "", x.partition(SUPPORT)[2]) for x in (source, variant))
    assert ours == theirs


@pytest.mark.parametrize("game", GAMES)
def test_a_game_is_minatars_own_and_a_seed_fixes_it(make, game):
    variant = make("minatar", "ppo_cnn_task")
    ours = variant.make_env(variant.Args(), game)
    for seed in range(20):  # each after another episode, whose last action must not stick
        theirs = gym.make(game, disable_env_checker=True)
        ours.reset(seed=2**40 + seed), theirs.reset(seed=seed)
        for action in np.random.default_rng(seed).integers(6, size=15):
            (view, *outcome, _), (screen, *expected, _) = ours.step(action), theirs.step(action)
            assert outcome == expected and view.sum() == screen.sum()
            assert np.array_equal(view[..., : screen.shape[2]], screen)
            if outcome[1]:
                break


@pytest.mark.parametrize(
    ("names", "base"), [("minatar+reservoir+ewc", "ppo_cnn_task"), ("minatar", "ppo_gnn_task")]
)
def test_games_in_turn_are_resumed_filmed_evaluated_and_scored(make, tmp_path, names, base):
    variant = make(names, base)
    flags = ["--env-ids", *SHORT, "--phase-steps", 32, "--total-timesteps", 160]
    flags += ["--reservoir-size", 20] * ("reservoir" in names)
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    train(variant, whole, *flags, "--capture-video")
    assert resume(variant, cut, *tiny(variant), *flags, prepare=at("update", 3, kill)).code < 0
    assert resume(variant, cut).code == 0
    assert_same_run(cut, whole)
    assert set(table(whole, "episodes")["env_id"]) == set(SHORT)
    assert [Image.open(path).size for path in whole.glob("*.gif")] == [(160, 160)] * 5

    assert set(analyze.scores(whole)["env_id"]) == {*SHORT, "all"}
    result = run(ROOT / "tools" / "evaluate.py", whole, "--video", tmp_path / "gifs")
    assert result.code == 0 and not result.err
    assert len(list(tmp_path.glob("gifs/*.gif"))) == 5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-ids MinAtar/Breakout-v1 MinAtar/Seaquest-v1", "same actions"),
        ("--env-ids CartPole-v1", "--view-size rows"),
        ("--env-ids MiniGrid-Empty-5x5-v0", "--view-size rows"),
    ],
)
def test_what_does_not_fit_is_refused(make, flags, cause):
    assert_refused(run(make("minatar", "ppo_cnn_task"), *flags.split()), cause)
