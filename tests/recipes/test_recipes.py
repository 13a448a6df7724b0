"""Each recipe is applied to a fresh copy, trained briefly, and must have its effect."""

import copy
import importlib
import itertools
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.core import constants
from minigrid.core.grid import Grid
from minigrid.wrappers import RGBImgPartialObsWrapper
from scipy import stats

import recipe
from harness import (
    NAMES,
    ROOT,
    load,
    scalars,
    table,
    tiny,
    train,
    weights,
)
from samples import gradients, random_views, rollout
from sweep import tiers

FITS = {
    "replay": "task",
    "reservoir": "task",
    "ewc": "task",
    "l2": "task",
    "shrink_perturb": "ppo",
    "attention": "gnn",
    "edge_index": "gnn",
    "memory": "ppo",
    "count_bonus": "ppo",
    "pixels": "ppo",
    "fast_walls": "ppo",
    "text": "ppo",
    "objects": "gnn",
    "cells": "gnn",
    "small_cnn": "cnn",
    "rare_rewards": "ppo",
    "idle_mask": "ppo",
    "self_imitation": "ppo",
    "touch_bonus": "ppo",
    "zero_mean_bonus": "ppo",
    "projections": "gnn",
    "solver": "gnn",
    "no_ids": "ppo",
    "relations": "gnn",
    "random_looks": "domain",
    "stream": "task",
    "joint": "task",
    "task_id": "task",
    "packnet": "task",
    "reset": "task",
    "reuse": "ppo",
    "map": "task",
    "forget_wins": "ppo",
    "sure_rehearsal": "task",
    "minatar": "task",
}
WHOLE = {"forget_wins": "self_imitation"}  # it cannot stand alone
DOOR_KEY = "MiniGrid-DoorKey-5x5-v0"


def bases(name):
    return [base for base in NAMES if FITS[name] in base]


def flat(agent):
    return torch.nn.utils.parameters_to_vector(agent.parameters()).detach()


# ==== Every recipe ================================================================================
@pytest.mark.parametrize("name", recipe.RECIPES)
def test_a_recipe_is_fresh(name):
    assert recipe.refreshed(name) == recipe.RECIPES[name].read_text()


@pytest.mark.parametrize("name", sorted(recipe.RECIPES.keys() - {"minatar"}))
def test_a_recipe_fits_its_scripts_at_any_view_size(make, name):
    for base, size in zip(bases(name), (5, 9, 3, 7), strict=False):
        variant = make(WHOLE.get(name, name), base)
        agent = variant.Agent(variant.Args(view_size=size))
        logits = agent(random_views(variant, count=2, view_size=size))[0]
        assert logits.shape == (2, 7)


@pytest.mark.parametrize("command", ["check --ignore I001,E402", "format --diff"])
def test_variants_keep_the_scripts_style(tmp_path, command):
    for name in recipe.RECIPES:
        code = recipe.apply(WHOLE.get(name, name), ROOT / f"{bases(name)[-1]}.py")
        (tmp_path / f"{name}.py").write_text(code)
    options = ["--no-cache", "--config", ROOT / "pyproject.toml", tmp_path]
    subprocess.run([sys.executable, "-m", "ruff", *command.split(), *options], check=True)


@pytest.mark.parametrize(
    ("name", "flag", "value"),
    [
        ("replay", "replay_size", 0),
        ("replay", "replay_batch", 10_001),
        ("replay", "replay_coef", np.nan),
        ("reservoir", "reservoir_size", 0),
        ("reservoir", "reservoir_coef", -1),
        ("l2", "l2_coef", np.nan),
        ("ewc", "ewc_coef", -1),
        ("ewc", "ewc_decay", 1.1),
        ("shrink_perturb", "perturb", 1.1),
        ("count_bonus", "bonus_coef", np.inf),
        ("memory", "num_minibatches", 9),
        ("objects", "max_nodes", 4),
        ("idle_mask", "mask_floor", 0),
        ("self_imitation", "imitation_size", 0),
        ("touch_bonus", "touch_coef", -1),
        ("relations", "max_nodes", 4),
        ("stream", "looks", 0),
        ("packnet", "packnet_at", 2),
        ("sure_rehearsal", "rehearsal_size", 0),
    ],
)
def test_a_bad_flag_is_refused_by_name(make, name, flag, value):
    variant = make(name, "ppo_gnn_task")
    with pytest.raises(SystemExit, match=f"--{flag.replace('_', '-')} must be"):
        variant.check_args(variant.Args(**{flag: value}))


# ==== Against forgetting ==========================================================================
@pytest.mark.parametrize(
    ("name", "strong"), [("replay", 10), ("reservoir", 30), ("ewc", 1e6), ("l2", 1e3)]
)
def test_the_first_tasks_policy_moves_less_during_the_second(make, tmp_path, name, strong):
    variant = make(name, "ppo_gnn_task")
    views = random_views(variant, tiny(variant)[1])
    flags = "--keep-checkpoints --update-epochs 12 --total-timesteps 128 --norm-adv".split()

    moved = {}
    for weight in 0, strong:
        folder = tmp_path / str(weight)
        train(variant, folder, f"--{name}-coef", weight, "--eval-episodes", 0, *flags)
        before, _ = variant.load_agent(folder, "checkpoints/64.pt")(views)
        after, _ = variant.load_agent(folder, "checkpoints/128.pt")(views)
        moved[weight] = (after.softmax(1) - before.softmax(1)).abs().mean()
    assert moved[strong] < moved[0] / 2


def test_the_replay_memory_is_bounded_and_holds_each_tasks_own_views(make, tmp_path):
    variant = make("replay", "ppo_cnn_task")
    train(variant, tmp_path / "run", "--replay-size", 40, "--norm-adv")
    agent = variant.load_agent(tmp_path / "run")
    assert agent.old_views.shape == (3, 40, 7, 7, 3)
    assert agent.old_views.flatten(2).any(2).all()

    types = agent.old_views[..., 0].flatten(1)
    assert (types == constants.OBJECT_TO_IDX["door"]).any(1).tolist() == [True, False, False]
    assert (types == constants.OBJECT_TO_IDX["goal"]).any(1).tolist() == [False, True, False]

    just_left = variant.cloning_loss(variant.Args(), agent, {2: 40})
    left_long_ago = variant.cloning_loss(variant.Args(), agent, {0: 40})
    assert just_left < left_long_ago / 10
    first_step, _ = scalars(tmp_path / "run")["losses/cloning"][0]
    assert first_step == 96  # the first update with another task to remember


def test_every_step_is_equally_likely_to_be_in_the_reservoir(make):
    variant = make("reservoir", "ppo_cnn_task")
    reservoir = variant.Agent(variant.Args(reservoir_size=20_000, view_size=3)).reservoir
    torch.manual_seed(0)
    for task, earlier, count in (0, 0, 10), (1, 10, 30), (2, 40, 60):
        reservoir.task = task
        steps = torch.arange(earlier, earlier + count, dtype=torch.uint8)
        reservoir.add(steps[:, None, None, None].expand(-1, 3, 3, 3), earlier)

    kept = reservoir.views[:, 0, 0, 0].long()
    assert stats.chisquare(kept.bincount(minlength=100)).pvalue > 0.001
    assert reservoir.tasks.equal((kept >= 10).long() + (kept >= 40))


def test_the_reservoir_keeps_the_policy_with_which_each_visit_ended(make, tmp_path):
    variant = make("reservoir", "ppo_cnn_task")
    flags = "--reservoir-size 60 --keep-checkpoints --eval-episodes 0 --norm-adv".split()
    train(variant, tmp_path / "run", *flags)
    last = variant.load_agent(tmp_path / "run")
    reservoir = last.reservoir
    for task, step in enumerate((64, 128, 192)):
        then = variant.load_agent(tmp_path / "run", f"checkpoints/{step}.pt")
        rows = reservoir.tasks == task
        assert rows.any()
        policies = then(reservoir.views[rows])[0].softmax(1)
        torch.testing.assert_close(reservoir.policies[rows], policies, rtol=0, atol=1e-3)

    assert reservoir.loss(last, 100) > 0
    reservoir.tasks.fill_(reservoir.task)  # the current task is free to change
    assert reservoir.loss(last, 100) == 0


@pytest.mark.parametrize(("flag", "step"), [("--no-l2-init", 128), ("--l2-init", 0)])
def test_l2_anchors_at_the_last_switch_or_at_the_start(make, tmp_path, flag, step):
    variant = make("l2", "ppo_cnn_task")
    flags = (
        "--task-steps 128 64 64 --total-timesteps 256 --eval-episodes 0 --keep-checkpoints".split()
    )
    train(variant, tmp_path / "run", flag, *flags)
    anchored = variant.load_agent(tmp_path / "run", f"checkpoints/{step}.pt")
    later = variant.load_agent(tmp_path / "run", "checkpoints/128.pt")
    assert later.anchor.weights.equal(flat(anchored))
    assert min(at for at, loss in scalars(tmp_path / "run")["losses/l2"] if loss) == step + 32


def test_the_fisher_matrix_is_that_of_a_plain_loop_with_unit_trace(make):
    variant = make("ewc", "ppo_cnn_task")
    agent = variant.Agent(variant.Args(view_size=3))
    agent.actor[-1].weight.data *= 200  # far from uniform, and unlike from view to view
    views = random_views(variant, count=12, view_size=3)
    assert 2 < len(views.unique(dim=0)) < 12

    expected = torch.zeros_like(flat(agent))
    for view, action in itertools.product(views, range(7)):
        logits, values = agent(view[None])
        log_prob = logits.log_softmax(1)[0, action]
        gradient = torch.cat([x.flatten() for x in gradients(log_prob + 0 * values[0], agent)])
        expected += log_prob.exp().detach() * gradient.square()
    agent.elastic.consolidate(agent, views, decay=0.5)
    torch.testing.assert_close(
        agent.elastic.fisher, expected / expected.sum(), atol=1e-9, rtol=1e-3
    )
    assert agent.elastic.anchor.equal(flat(agent))

    agent.actor[-1].weight.data /= 100  # far smaller gradients count no less
    agent.elastic.consolidate(agent, views, decay=0.5)
    assert agent.elastic.fisher.sum() == pytest.approx(1.5, abs=1e-4)

    agent.actor[-1].bias.data[0] = 1000  # a certain policy adds nothing, and no NaN
    agent.elastic.consolidate(agent, views, decay=0.5)
    assert agent.elastic.fisher.sum() == pytest.approx(0.75, abs=1e-4)


@pytest.mark.parametrize("name", [*tiers.METHODS, "idle_mask", "reset"])
def test_a_method_fits_a_network_that_is_frozen_in_part_and_has_grown(make, tmp_path, name):
    source = Path(make(name, "ppo_cnn_task").__file__).read_text()
    end = "\n    def forward(self, views: Tensor | Array)"
    added = "        self.encoder.stem.requires_grad_(False)\n        self.more = nn.Linear(2, 2)\n"
    (tmp_path / "my_task.py").write_text(source.replace(end, added + end))
    train(tmp_path / "my_task.py", tmp_path / "run", "--keep-checkpoints", "--eval-episodes", 0)
    mine = load(tmp_path / "my_task.py")
    first, last = (mine.load_agent(tmp_path / "run", f"checkpoints/{x}.pt") for x in (0, 192))
    assert flat(first.encoder.stem).equal(flat(last.encoder.stem))
    assert not flat(first.actor).equal(flat(last.actor))


def test_a_short_visit_takes_no_room_from_the_replay_of_the_others(make, tmp_path):
    variant = make("replay", "ppo_cnn_task")
    flags = "--task-steps 256 64 64 --total-timesteps 384 --replay-size 200 --eval-episodes 0"
    train(variant, tmp_path / "run", *flags.split())
    agent = variant.load_agent(tmp_path / "run")
    assert agent.old_views.flatten(2).any(2).sum(1).tolist() == [200, 64, 64]

    shown = []
    agent.register_forward_pre_hook(lambda _, inputs: shown.append(inputs[0]))
    variant.cloning_loss(variant.Args(replay_batch=500), agent, {0: 200, 1: 64})
    assert shown[0].flatten(1).any(1).all()  # no empty slot is drawn


@pytest.mark.parametrize("name", [*tiers.METHODS, "reset"])
def test_a_method_waits_for_the_switch_however_often_it_is_evaluated(make, tmp_path, name):
    flags = (
        "--task-steps 128 64 64 --total-timesteps 256 --eval-episodes 0 --keep-checkpoints".split()
    )
    flags += ["--view-size", 3]
    train(make(name, "ppo_cnn_task"), tmp_path / "variant", *flags)
    train(ROOT / "ppo_cnn_task.py", tmp_path / "plain", *flags)
    for step, is_same in (128, True), (192, False):
        ours, plain = (
            weights(tmp_path / x, f"checkpoints/{step}.pt") for x in ("variant", "plain")
        )
        assert ours["actor.0.weight"].equal(plain["actor.0.weight"]) == is_same


# ==== shrink_perturb ==============================================================================
def test_each_switch_moves_the_weights_towards_new_fresh_ones(make, tmp_path):
    variant = make("shrink_perturb", "ppo_cnn_task")
    flags = "--perturb 0.25 --learning-rate 1e-30 --keep-checkpoints --eval-episodes 0"
    train(variant, tmp_path / "run", *flags.split())
    start, first, second, third = (
        weights(tmp_path / "run", f"checkpoints/{step}.pt")["encoder.readout.weight"]
        for step in (0, 64, 128, 192)
    )
    torch.testing.assert_close(first, start)  # the first phase follows no switch

    # Fresh weights are orthogonal with gain sqrt(2), and unrelated to any earlier ones.
    drawn = torch.cat([start, (second - 0.75 * first) / 0.25, (third - 0.75 * second) / 0.25])
    products = drawn @ drawn.T
    torch.testing.assert_close(products.diag(), torch.full((384,), 2.0), rtol=0, atol=1e-3)
    assert products.triu(1).abs().max() < 0.5


# ==== attention and edge_index ====================================================================
def test_attention_weights_are_learned_and_keep_to_the_graph(make, tmp_path):
    variant = make("attention", "ppo_gnn_domain")
    train(variant, tmp_path / "run", "--keep-checkpoints", "--heads", 2, "--eval-episodes", 0)
    first = weights(tmp_path / "run", "checkpoints/0.pt")["encoder.graph_layers.0.att_src"]
    encoder = variant.load_agent(tmp_path / "run").encoder
    layer = encoder.graph_layers[0]
    assert first.shape[-2:] == (2, 32)
    assert not first.equal(layer.att_src)

    nodes = torch.randn(1, 25, 32, requires_grad=True)
    layer(nodes, encoder.adjacency)[0, 0].sum().backward()
    assert nodes.grad[0].any(1).nonzero().ravel().tolist() == [0, 1, 5, 6]


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"graph": "rook", "view_size": 9},
        {"graph": "none"},
        {"graph": "complete", "readout": "mean"},
    ],
)
def test_sparse_graphsage_equals_the_dense_encoder(make, flags):
    variant = make("edge_index", "ppo_gnn_domain")
    args = variant.Args(**flags)
    sparse = variant.Encoder(args, channels=3).double()
    dense = importlib.import_module("ppo_gnn_domain").Encoder(args, channels=3).double()

    def dense_name(name):
        name = name.replace("lin_r.weight", "lin_root.weight")
        return name.replace("lin_l.weight", "lin_rel.weight").replace("lin_l.bias", "lin_root.bias")

    dense.load_state_dict({dense_name(name): x for name, x in sparse.state_dict().items()})
    planes = torch.randn(5, 3, args.view_size, args.view_size, dtype=torch.double)
    torch.testing.assert_close(sparse(planes), dense(planes))

    sparse(planes).square().sum().backward()
    dense(planes).square().sum().backward()
    for name, parameter in sparse.named_parameters():
        torch.testing.assert_close(parameter.grad, dense.get_parameter(dense_name(name)).grad)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("layer", ["GATv2Conv", "GINConv"])
def test_another_sparse_layer_is_one_line(tmp_path, capsys, layer, precision):
    source = recipe.apply("edge_index", ROOT / "ppo_gnn_domain.py")
    (suggested,) = [line.strip("# ") for line in source.splitlines() if f"pyg.{layer}(" in line]
    path = tmp_path / "edited.py"
    path.write_text(source.replace("pyg.SAGEConv(inputs, outputs)", suggested))

    variant = load(path)
    args = variant.Args(env_id=DOOR_KEY, update_epochs=1, num_minibatches=1)
    agent = variant.Agent(args, precision)
    assert [type(x).__name__ for x in agent.encoder.graph_layers] == [layer, layer]

    before = copy.deepcopy(agent.encoder.graph_layers)
    batch, _ = rollout(variant, args, agent, [variant.make_train_env(args, 0)], steps=8)
    optimizer = torch.optim.Adam(agent.parameters())
    variant.update(args, agent, optimizer, batch, np.random.default_rng(0))
    assert "warning" not in capsys.readouterr().err  # so the views of a batch do not mix
    assert not flat(before).equal(flat(agent.encoder.graph_layers))


# ==== count_bonus and pixels ======================================================================
def test_a_view_pays_once_in_an_episode_and_less_in_each_further_one(make):
    variant = make("count_bonus", "ppo_cnn_domain")
    env = variant.make_env(variant.Args(), "MiniGrid-Empty-5x5-v0")
    env = variant.CountBonus(env, np.zeros(2**18, np.int32), coef=2)
    for episode in 1, 2, 3:
        env.reset(seed=0)
        rewards = [env.step(0)[1] for _ in range(100)]  # it turns on the spot until the time limit
        assert rewards == pytest.approx([2 / episode**0.5] * 4 + [0] * 96)


def test_the_count_bonus_is_not_logged(make, tmp_path):
    variant = make("count_bonus", "ppo_cnn_domain")
    flags = f"--env-id {DOOR_KEY} --bonus-coef 2 --eval-episodes 0"
    flags += " --num-steps 125 --phase-steps 500 --total-timesteps 500"
    train(variant, tmp_path / "run", *flags.split())

    episodes = table(tmp_path / "run", "episodes")
    own = np.where(episodes["length"] < 250, 1 - 0.9 * episodes["length"] / 250, 0)
    assert len(episodes)
    assert episodes["return"].tolist() == pytest.approx(own.tolist(), abs=1e-5)
    assert weights(tmp_path / "run")["meetings"].any()


def image_of(variant, view):
    planes = variant.to_planes(torch.as_tensor(view)[None], "pixels")[0]
    size = len(view)
    tiles = (planes * 255).round().reshape(8, 8, 3, size, size)  # row, column, RGB, x, y
    return tiles.permute(4, 0, 3, 1, 2).reshape(8 * size, 8 * size, 3).numpy()


@pytest.mark.parametrize(
    ("env_id", "size"), [("MiniGrid-GoToObject-8x8-N2-v0", 7), (DOOR_KEY, 7), (DOOR_KEY, 5)]
)
def test_pixels_are_minigrids_own_rendering(make, env_id, size):
    variant = make("pixels", "ppo_cnn_domain")
    ours = variant.make_env(variant.Args(view_size=size), env_id)
    theirs = RGBImgPartialObsWrapper(gym.make(env_id, agent_view_size=size), tile_size=8)
    ours.reset(seed=0)
    theirs.reset(seed=0)
    for action in np.random.default_rng(0).integers(4, size=60):
        assert (image_of(variant, ours.step(action)[0]) == theirs.step(action)[0]["image"]).all()


def test_pixels_draw_an_added_colour(make, monkeypatch):
    monkeypatch.setitem(constants.COLORS, "orange", np.array([255, 128, 0]))
    monkeypatch.setitem(constants.COLOR_TO_IDX, "orange", 8)  # after a gap in the ids
    monkeypatch.setitem(constants.IDX_TO_COLOR, 8, "orange")
    monkeypatch.setattr(Grid, "tile_cache", dict(Grid.tile_cache))
    view = np.full((3, 3, 3), (constants.OBJECT_TO_IDX["wall"], 8, 0), np.uint8)
    red, green, blue = image_of(make("pixels", "ppo_cnn_domain"), view)[4, 4]
    assert red == 255 > green > blue


@pytest.mark.parametrize("ids", ["OBJECT_TO_IDX", "COLOR_TO_IDX", "STATE_TO_IDX"])
def test_pixels_refuse_by_name_what_minigrid_cannot_draw(make, monkeypatch, ids):
    extended = getattr(constants, ids)
    monkeypatch.setitem(extended, "novel", len(extended))
    variant = make("pixels", "ppo_cnn_domain")
    with pytest.raises(SystemExit, match="cannot draw .*novel"):
        variant.Agent(variant.Args())
