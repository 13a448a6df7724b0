"""No trick, and no helper, may make an edited copy of a script silently wrong."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.nn import DenseGCNConv, GINConv

from harness import (
    assert_refused,
    assert_same_run,
    edited,
    load,
    on_two_scripts,
    resume,
    run,
    scalars,
    table,
    tiny,
    train,
    weights,
)
from samples import random_views

BUILD = "        self.readout = nn.Linear(side**2 * 128 if self.flatten else 128, 128)\n"
OUTPUT = "        return self.readout(pooled).relu()  # (batch, 128)\n"
MAKE = "    env: Any = gym.make(env_id, disable_env_checker=True)\n    if env.unwrapped.agent_view"
OPTIMIZER = "torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)\n"
EMPTY = ["--env-id", "MiniGrid-Empty-5x5-v0", "--precision", "fp32"]  # many views repeat

# What the encoder gains, what it does to its output `x`, and what the script must say.
ENCODERS = {
    "a GRU": (
        "self.gru = nn.GRUCell(128, 128); self.states = {}",
        "x = self.gru(x, self.states.get(len(x))); self.states[len(x)] = x.detach().clone()",
        "changes its attributes",
    ),
    "NumPy noise": (
        "",
        "x = x + torch.tensor(np.random.normal(size=x.shape)).float()",
        "draws random numbers",
    ),
    "dropout in training alone": ("self.drop = nn.Dropout()", "x = self.drop(x)", "draws random"),
    "a counter": ("self.calls = 0", "self.calls += 1; x = x + self.calls / 99", "changes its"),
    "batch normalisation by hand": ("", "x = x - x.mean(0)", "looks across the batch"),
    "batch normalisation": ("self.norm = nn.BatchNorm1d(128)", "x = self.norm(x)", "changes its"),
    "a row's place": ("", "x = x + torch.arange(len(x))[:, None]", "looks across the batch"),
    "kept activations": ("", "self.last = x", "changes its attributes"),
}
EXTRA_LOSS = "    return loss, stats\n"


def with_encoder(path, build, forward, *others):
    body = f"        x = self.readout(pooled).relu()\n        {forward}\n        return x\n"
    changes = [(BUILD, f"{BUILD}        {build}\n"), (OUTPUT, body), *others]
    return edited("ppo_gnn_domain", path / "mine.py", *changes)


@pytest.mark.parametrize("edit", ENCODERS)
def test_an_edited_encoder_trains_as_it_does_without_shortcuts(tmp_path, edit):
    build, forward, said = ENCODERS[edit]
    loss = "    return loss + agent.encoder.last.square().mean(), stats\n"
    others = [(EXTRA_LOSS, loss)] if edit == "kept activations" else []
    mine = with_encoder(tmp_path, build, forward, *others)

    result = train(mine, tmp_path / "default", *EMPTY)
    plain = train(mine, tmp_path / "plain", *EMPTY, "--no-shortcuts")
    assert_same_run(tmp_path / "default", tmp_path / "plain")
    assert result.err.count("own forward pass") == 1 and said in result.err
    assert "own forward pass" not in plain.err
    if edit in ("a GRU", "NumPy noise", "dropout in training alone"):
        assert result.err.count("probability ratio is not 1") == 1


def test_a_harmless_edit_keeps_the_shortcuts(tmp_path):
    build = "self.norm = nn.LayerNorm(128); self.act = lambda x: x.relu()"
    mine = with_encoder(tmp_path, build, "x = self.act(self.norm(x))")
    assert "warning" not in train(mine, tmp_path / "run", *EMPTY).err


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_our_own_scripts_give_no_warning(script, tmp_path, precision):
    assert "warning" not in train(script, tmp_path, "--precision", precision).err


def test_the_probe_leaves_the_agent_and_the_random_streams_alone(script):
    class Noisy(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x + torch.rand(1) + np.random.rand() + random.random()

    args, view = script.Args(), random_views(script, count=1)[0].numpy()
    agent = script.Agent(args).eval()
    agent.encoder = nn.Sequential(agent.encoder, Noisy())
    before = script.random_streams()
    script.try_shortcuts(args, agent, view)
    assert script.random_streams() == before and not script.TRUSTED[agent]
    assert agent.encoder[1].calls == 0 and not agent.training


def test_a_hook_sees_every_view_and_none_of_the_probes(script):
    args, views, sizes = script.Args(), random_views(script, count=1).repeat(20, 1, 1, 1), []
    agent = script.Agent(args)
    agent.encoder.register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    script.try_shortcuts(args, agent, views[0].numpy())
    script.forward_distinct(agent, views)
    assert sizes == [20]


def test_a_dependence_that_begins_at_a_switch_is_found(tmp_path):
    hook = "    try_shortcuts(args, agent, views[0])\n"
    switch = (hook, "    agent.encoder.gate = phase\n" + hook)
    mine = with_encoder(tmp_path, "self.gate = 0", "x = x - self.gate * x.mean(0)", switch)
    assert "warning" not in train(mine, tmp_path / "run", "--total-timesteps", 64).err
    assert "looks across" in train(mine, tmp_path / "longer").err


@pytest.mark.parametrize(
    ("size", "made"),
    [
        (9, "gym.make(env_id, agent_view_size=9)"),
        (5, "import_module('minigrid.wrappers').ViewSizeWrapper(gym.make(env_id), 5)"),
    ],
)
def test_another_view_in_make_env_is_followed_or_named(tmp_path, size, made):
    change = (MAKE, f"    env = {made}\n    if env.unwrapped.agent_view")
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", change)
    assert_refused(run(mine, *tiny(mine)), f"pass --view-size {size}")
    train(mine, tmp_path / "run", "--view-size", size)

    module = load(mine)
    fast, plain = (random_views(module, view_size=size, shortcuts=on) for on in (True, False))
    assert fast.equal(plain) and fast.shape[1:] == (size, size, 3)


def test_initialise_leaves_other_layers_as_they_made_themselves(script):
    inner = nn.Sequential(nn.Linear(8, 8))
    others = nn.ModuleList([nn.LayerNorm([16, 6, 6]), GINConv(inner), nn.GRUCell(4, 4)])
    before = {name: value.clone() for name, value in others.state_dict().items()}

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.others, self.linear = others, nn.Linear(4, 4)

    block = script.initialise(nn.Sequential(Block()), gain=1)[0]
    torch.testing.assert_close(others.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(block.linear.weight @ block.linear.weight.T, torch.eye(4))


def test_lazy_layers_train_and_load(tmp_path):
    layers = ("DenseSAGEConv(32, 64)", "DenseGCNConv(-1, 64)")
    imports = ("import DenseSAGEConv", "import DenseGCNConv, DenseSAGEConv")
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", layers, imports)
    assert "warning" not in train(mine, tmp_path / "run").err
    first = load(mine).load_agent(tmp_path / "run").encoder.graph_layers[0]
    assert isinstance(first, DenseGCNConv) and first.lin.weight.shape == (64, 32)


def rates(run_dir):
    groups = torch.load(run_dir / "checkpoint.pt")["optimizer"]["param_groups"]
    return [group["lr"] for group in groups]


@on_two_scripts
@pytest.mark.parametrize(("flags", "share"), [([], 1), (["--anneal-lr"], 1 / 6)])
def test_each_parameter_group_keeps_its_own_rate(script, tmp_path, flags, share):
    groups = (
        "[dict(params=agent.actor.parameters(), lr=0.6), dict(params=agent.critic.parameters())]"
    )
    change = (OPTIMIZER, f"torch.optim.Adam({groups}, 0.06)\n")
    mine = edited(script.__name__, tmp_path / f"my_{script.EXPERIMENT}.py", change)
    train(mine, tmp_path / "run", *flags)
    assert rates(tmp_path / "run") == pytest.approx([0.6 * share, 0.06 * share])


def test_a_scheduler_is_followed(tmp_path):
    scheduler = (
        "        optimizer.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)\n"
    )
    update = "        scalars = update(args, agent, optimizer, batch, rng)\n"
    changes = [
        (OPTIMIZER, OPTIMIZER + scheduler),
        (update, update + "        optimizer.scheduler.step()\n"),
    ]
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", *changes)
    train(mine, tmp_path / "run", "--learning-rate", 0.064)
    assert rates(tmp_path / "run") == pytest.approx([0.001])
    assert "scheduler's own state" in resume(mine, tmp_path / "run", "--total-timesteps", 256).err
    assert_refused(run(mine, *tiny(mine), "--anneal-lr"), "scheduler")


def test_the_marked_places_take_a_bonus_and_a_loss(tmp_path):
    bonus = ("rewards[t, i] = reward\n", "rewards[t, i] = reward + 100\n")
    loss = (EXTRA_LOSS, "    stats['mine'] = (values > 0).sum()\n" + EXTRA_LOSS)
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", bonus, loss)
    train(mine, tmp_path / "run")
    shown = scalars(tmp_path / "run")
    assert len(shown["losses/mine"]) == 6 and shown["losses/value_loss"][0][1] > 1000
    assert table(tmp_path / "run", "episodes")["return"].max() <= 1
    assert weights(tmp_path / "run")["critic.4.bias"] > 0


def test_a_wrapper_that_ends_episodes_too_late_is_named(tmp_path):
    plain = "make_env(args, args.env_ids[phase % len(args.env_ids)])"
    mine = edited(
        "ppo_cnn_task", tmp_path / "my_task.py", (plain, f"gym.wrappers.TimeLimit({plain}, 1)")
    )
    assert_refused(run(mine, *tiny(mine)), "must go inside make_env")
