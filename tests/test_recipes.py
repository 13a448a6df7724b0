"""Each recipe is applied to a fresh copy, trained briefly, and must have its effect."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.wrappers import RGBImgPartialObsWrapper

import recipe
from faults import at, kill
from harness import NAMES, ROOT, assert_same_run, load, run, scalars, table, tiny, train, weights
from samples import random_views, rollout

FITS = {"replay": "task", "ewc": "task", "attention": "gnn", "count_bonus": "ppo", "pixels": "ppo"}


@pytest.fixture
def make(tmp_path):
    def variant(name, base):
        path = tmp_path / f"{base}_{name}.py"
        path.write_text(recipe.apply(name, ROOT / f"{base}.py"))
        return load(path)

    return variant


@pytest.mark.parametrize("name", recipe.RECIPES)
def test_a_recipe_is_fresh_and_fits_its_scripts(make, name):
    assert recipe.refreshed(name) == recipe.RECIPES[name].read_text()
    for base in (base for base in NAMES if FITS[name] in base):
        variant = make(name, base)
        assert variant.Agent(variant.Args())(random_views(variant, count=2))[0].shape == (2, 7)


@pytest.mark.parametrize(("name", "base"), [*((name, "ppo_gnn_task") for name in FITS), ("replay", "ppo_cnn_task")])
def test_a_killed_variant_ends_as_an_unbroken_one(make, tmp_path, name, base):
    variant = make(name, base)
    train(variant, tmp_path / "whole")
    assert run(variant, *tiny(variant), "--run-dir", tmp_path / "cut", prepare=at("update", 6, kill)).code < 0
    train(variant, tmp_path / "cut", "--resume")
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(("name", "flag", "strong"), [("replay", "--replay-coef", 10), ("ewc", "--ewc-coef", 1e4)])
def test_the_first_tasks_policy_moves_less_during_the_second(make, task_script, tmp_path, name, flag, strong):
    variant, moved = make(name, task_script.__name__), {}
    views = random_views(variant, tiny(variant)[1])
    for weight in 0, strong:
        folder = tmp_path / str(weight)
        train(variant, folder, flag, weight, "--keep-checkpoints", "--update-epochs", 12, "--total-timesteps", 128)
        before, after = (variant.load_agent(folder, f"checkpoints/{step}.pt")(views)[0] for step in (64, 128))
        moved[weight] = (after.softmax(1) - before.softmax(1)).abs().mean()
    assert moved[strong] < moved[0] / 2


def test_the_replay_memory_is_bounded_and_holds_each_tasks_own_views(make, tmp_path):
    variant = make("replay", "ppo_cnn_task")
    train(variant, tmp_path / "run", "--replay-size", 40)
    agent = variant.load_agent(tmp_path / "run")
    assert agent.old_views.shape == (3, 40, 7, 7, 3) and agent.old_views.flatten(2).any(2).all()
    has_door, has_goal = ((agent.old_views[..., 0] == variant.TYPES[x]).flatten(1).any(1) for x in ("door", "goal"))
    assert has_door.tolist() == [True, False, False] and has_goal.tolist() == [False, True, False]
    assert variant.cloning_loss(variant.Args(), agent, [2]) < 1e-3 < variant.cloning_loss(variant.Args(), agent, [0])
    assert scalars(tmp_path / "run")["losses/cloning"][0][0] == 96  # the first update with another task to remember


def test_attention_weights_are_learned_and_keep_to_the_graph(make, tmp_path):
    variant = make("attention", "ppo_gnn_domain")
    train(variant, tmp_path / "run", "--keep-checkpoints", "--heads", 2)
    first, last = (weights(tmp_path / "run", f"checkpoints/{n}.pt")["encoder.graph_layers.0.att_src"] for n in (0, 192))
    assert first.shape[-2:] == (2, 32) and not first.equal(last)
    encoder, nodes = variant.load_agent(tmp_path / "run").encoder, torch.randn(1, 25, 32, requires_grad=True)
    encoder.graph_layers[0](nodes, encoder.adjacency)[0, 0].sum().backward()
    assert nodes.grad[0].any(1).nonzero().ravel().tolist() == [0, 1, 5, 6]


def test_the_count_bonus_is_learned_from_but_not_logged(make, tmp_path):
    variant, door_key = make("count_bonus", "ppo_cnn_domain"), "MiniGrid-DoorKey-5x5-v0"
    args, batches = variant.Args(env_id=door_key, gamma=0, bonus_coef=2), []
    agent = variant.Agent(args)
    for _ in range(2):  # the same steps twice; with gamma 0 a return is that step's reward
        batches.append(rollout(variant, args, agent, [variant.make_train_env(args, 0)], steps=6)[0])
    assert (batches[0].returns > 0).all() and batches[0].returns.max() <= 2.001
    torch.testing.assert_close(batches[1].returns, batches[0].returns / 2**0.5)
    flags = f"--env-id {door_key} --bonus-coef 2 --num-envs 1 --num-steps 125 --phase-steps 500 --total-timesteps 500"
    train(variant, tmp_path / "run", *flags.split())
    episodes = table(tmp_path / "run", "episodes")
    own = np.where(episodes["length"] < 250, 1 - 0.9 * episodes["length"] / 250, 0)
    assert len(episodes) and episodes["return"].tolist() == pytest.approx(own.tolist(), abs=1e-5)
    assert weights(tmp_path / "run")["visits"].sum() == 500


@pytest.mark.parametrize("env_id", ["MiniGrid-GoToObject-8x8-N2-v0", "MiniGrid-DoorKey-5x5-v0"])
def test_pixels_are_minigrids_own_rendering(make, env_id):
    variant, rng = make("pixels", "ppo_cnn_domain"), np.random.default_rng(0)
    ours, theirs = variant.make_env(variant.Args(), env_id), RGBImgPartialObsWrapper(gym.make(env_id), tile_size=8)
    ours.reset(seed=0), theirs.reset(seed=0)
    for action in rng.integers(4, size=60):
        planes = variant.to_planes(torch.as_tensor(ours.step(action)[0])[None], variant.Args().features)
        image = (planes[0] * 255).round().reshape(8, 8, 3, 7, 7).permute(4, 0, 3, 1, 2).reshape(56, 56, 3)
        assert (image.numpy() == theirs.step(action)[0]["image"]).all()


def test_make_never_overwrites_and_names_a_misfit(tmp_path, monkeypatch):
    def command(*words):
        monkeypatch.setattr("sys.argv", ["recipe.py", *map(str, words)])
        recipe.main()

    monkeypatch.chdir(tmp_path)
    command("make", "replay", ROOT / "ppo_gnn_task.py")
    with pytest.raises(SystemExit, match="exists"):
        command("make", "replay", ROOT / "ppo_gnn_task.py")
    with pytest.raises(SystemExit, match="does not fit"):
        command("make", "attention", ROOT / "ppo_cnn_task.py")
    assert [path.name for path in tmp_path.iterdir()] == ["ppo_gnn_task_replay.py"]


def test_refresh_follows_a_script_that_has_moved(tmp_path, monkeypatch):
    expected = recipe.apply("ewc", ROOT / "ppo_gnn_task.py").replace("norm: float = 0.5", "norm: float = 1.0")
    moved = tmp_path / "ppo_gnn_task.py"
    moved.write_text("\n" + (ROOT / moved.name).read_text().replace("norm: float = 0.5", "norm: float = 1.0"))
    monkeypatch.setattr(recipe, "ROOT", tmp_path)
    monkeypatch.setitem(recipe.RECIPES, "ewc", tmp_path / "ewc.diff")
    shutil.copy(ROOT / "recipes" / "ewc.diff", tmp_path)
    recipe.RECIPES["ewc"].write_text(recipe.refreshed("ewc"))
    assert recipe.apply("ewc", moved) == "\n" + expected and "norm: float = 1.0" in recipe.RECIPES["ewc"].read_text()
    moved.write_text(moved.read_text().replace("longer gradients", "long gradients"))  # the line next to a change
    with pytest.raises(SystemExit, match="does not fit"):
        recipe.refreshed("ewc")
