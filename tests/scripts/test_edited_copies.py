"""An edited copy of a script is never wrong in silence."""

import re
import shutil
import sys

import pytest
import torch

from faults import at, kill
from harness import (
    ROOT,
    TWO,
    assert_refused,
    assert_same_run,
    config,
    contents,
    edited,
    load,
    resume,
    run,
    scalars,
    table,
    tiny,
    train,
    warnings_of,
    weights,
)
from samples import random_views

SCRIPTS = ["ppo_gnn_domain"]
BUILD = "        self.flatten = args.readout"
OUTPUT = "        return self.readout(pooled).relu()  # (batch, 128)\n"
SWITCH = "    # EDIT: an action at a switch"
KEEP = "    # EDIT: what must be kept"
LOSS = "    # EDIT: an extra loss"
OPTIMIZER = "torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)\n"
EMPTY = ["--env-id", "MiniGrid-Empty-5x5-v0", "--precision", "fp32"]  # many views repeat
PYG_ENCODER = """
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, global_mean_pool
from torch_geometric.utils import grid

class Encoder(nn.Module):
    def __init__(self, args, channels):
        super().__init__()
        self.layer = GCNConv(channels, 128)

    def forward(self, planes):
        batch = Batch.from_data_list([Data(x.flatten(1).T, grid(7, 7)[0]) for x in planes])
        return global_mean_pool(self.layer(batch.x, batch.edge_index), batch.batch)
"""


def before(place, code):
    return place, f"{code}\n{place}"


def on_features(code):
    return OUTPUT, f"        x = self.readout(pooled).relu()\n        return {code}\n"


FORWARD_EDITS = {
    "dropout that is ramped up from 0": [
        before(BUILD, "        self.drop = nn.Dropout(0)"),
        on_features("self.drop(x)"),
        before("        steps = min(", "        agent.encoder.drop.p = run.step / 400"),
    ],
    "normalising over the batch": [on_features("x - x.mean(0)")],
}
ANCHOR = "agent.anchor = agent.actor[0].weight.detach().clone()"
PULL = "loss = loss + (agent.actor[0].weight - getattr(agent, 'anchor', 0)).square().sum()"
STATEFUL_EDITS = {
    "a frozen encoder": [before(SWITCH, "    if phase == 1: agent.encoder.requires_grad_(False)")],
    "an anchor in an attribute": [before(KEEP, f"    {ANCHOR}"), before(LOSS, f"    {PULL}")],
}


@pytest.mark.parametrize("edit", FORWARD_EDITS)
def test_an_edit_that_makes_the_update_see_another_policy_gets_a_warning(tmp_path, edit):
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", *FORWARD_EDITS[edit])
    assert "another policy" in train(mine, tmp_path / "run", *EMPTY, "--learning-rate", 0.003).err


@pytest.mark.parametrize("script", TWO, indirect=True)
def test_a_copy_with_a_comment_trains_as_its_original_does(script, finished_run, tmp_path):
    mine = edited(script.__name__, tmp_path / f"{script.__name__}.py", before(LOSS, "    # mine"))
    train(mine, tmp_path / "run")
    assert_same_run(tmp_path / "run", finished_run)


@pytest.mark.parametrize("edit", STATEFUL_EDITS)
def test_an_edit_whose_state_a_checkpoint_may_lack_is_not_resumed(tmp_path, edit):
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", *STATEFUL_EDITS[edit])
    folder = tmp_path / "run"
    assert resume(mine, folder, *tiny(mine), prepare=at("update", 6, kill)).code < 0
    kept = contents(folder)
    assert_refused(resume(mine, folder), "--resume-edited", "`kept`", "scheduler")
    assert contents(folder) == kept

    assert resume(mine, folder, "--resume-edited").code == 0
    assert_refused(resume(mine, folder, "--total-timesteps", 256), "--resume-edited")  # each time


def manuals_edits(heading):
    """Each block of that section has a line of the script, and then the lines to add below it."""
    section = (
        (ROOT / "docs" / "modify.md").read_text().split(f"### {heading}\n")[1].split("\n##")[0]
    )
    for hunk in re.findall(r"(?m)^ (.*\n)((?:\+.*\n)+)", section):
        yield hunk[0], hunk[0] + re.sub(r"(?m)^\+", "", hunk[1])


@pytest.mark.parametrize("heading", ["A scheduler", "A teacher"])
def test_what_is_kept_resumes_exactly_and_loads(tmp_path, finished_run, heading):
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", *manuals_edits(heading))
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    train(mine, whole)
    assert not weights(whole)["actor.0.weight"].equal(weights(finished_run)["actor.0.weight"])
    assert resume(mine, cut, *tiny(mine), prepare=at("update", 6, kill)).code < 0
    assert_refused(resume(ROOT / "ppo_gnn_domain.py", cut, "--resume-edited"), "`kept` has")
    assert resume(mine, cut, "--resume-edited").code == 0
    assert_same_run(cut, whole)
    assert run(ROOT / "tools" / "evaluate.py", cut).code == 0


def test_a_state_that_could_not_be_loaded_is_refused_before_training(tmp_path):
    line = "    kept['mine'] = type('Mine', (), {'state_dict': lambda _: {'x': np.zeros(3)}})()"
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", before("    run = Run(", line))
    assert_refused(run(mine, *tiny(mine)), "tensors and plain values", "numpy")


@pytest.mark.parametrize("flags", [[], ["--resume"]])
@pytest.mark.parametrize("place", [LOSS, "    # EDIT: a metric"])
def test_a_copy_that_crashed_at_its_start_runs_once_mended(tmp_path, finished_run, place, flags):
    command = [tmp_path / "mine.py", *tiny("domain"), "--run-dir", tmp_path / "run", *flags]
    edited("ppo_gnn_domain", tmp_path / "mine.py", before(place, "    typo"))
    assert "NameError" in run(*command).err
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", before(place, "    # mended"))
    assert run(*command).code == 0
    assert_same_run(tmp_path / "run", finished_run)
    assert (tmp_path / "run" / "mine.py").read_text() == mine.read_text()


def test_an_encoder_from_torch_geometric_takes_the_place_of_the_whole_block(tmp_path):
    text = (ROOT / "ppo_gnn_domain.py").read_text()
    block = re.search(r"(?s)\nfrom torch_geometric.*?(?=# <<< encoder)", text)[0]
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", (block, PYG_ENCODER))
    train(mine, tmp_path / "run")
    assert "encoder.layer.lin.weight" in weights(tmp_path / "run")


def test_other_code_goes_on_only_when_told_and_is_kept_beside_the_first(script, copy, tmp_path):
    mine = edited(script.__name__, tmp_path / "mine.py", before(LOSS, "    # mine"))
    assert_refused(resume(mine, copy, "--total-timesteps", 256), "--resume-edited")
    result = resume(mine, copy, "--total-timesteps", 256, "--resume-edited")
    assert result.code == 0 and config(copy)["edits"]
    kept = {path.read_text() for path in copy.glob("*.py")}
    assert kept == {mine.read_text(), (ROOT / f"{script.__name__}.py").read_text()}
    assert_refused(resume(script, copy, "--total-timesteps", 320), "did not begin the run")


def test_a_windows_checkout_is_as_released(script, finished_run, tmp_path):
    path = tmp_path / f"{script.__name__}.py"
    path.write_text((ROOT / path.name).read_text(), "utf-8-sig", newline="\r\n")
    result = train(path, tmp_path / "run", "--total-timesteps", 64)
    assert not warnings_of(result)
    assert resume(path, tmp_path / "run", "--total-timesteps", 192).code == 0
    assert_same_run(tmp_path / "run", finished_run)
    assert config(tmp_path / "run")["script_sha256"] == config(finished_run)["script_sha256"]


def test_a_program_that_imports_a_script_may_have_patched_it(script, copy, monkeypatch):
    flags = ["--resume", "--run-dir", str(copy), "--total-timesteps", "256"]
    monkeypatch.setattr(sys, "argv", ["program", *flags])
    with pytest.raises(SystemExit, match="--resume-edited"):
        script.main()


def test_another_network_with_the_same_shapes_is_not_loaded(domain_script, tmp_path):
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", ("nodes.mean(1)", "nodes.amax(1)"))
    train(mine, tmp_path / "mine", "--readout", "mean")
    train(domain_script, tmp_path / "ours", "--readout", "mean")
    for loader, folder in (domain_script, "mine"), (load(mine), "ours"):
        with pytest.raises(SystemExit, match="other code trained"):
            loader.load_agent(tmp_path / folder)
    assert load(mine).load_agent(tmp_path / "mine").args.readout == "mean"
    assert domain_script.load_agent(tmp_path / "mine", check=False).args.num_steps == 16


def test_a_layer_may_leave_its_size_open(tmp_path):
    layers = ("[DenseSAGEConv(32, 64), DenseSAGEConv(64, 128)]", "[GCN(-1, 64), GCN(-1, 128)]")
    imported = ("import DenseSAGEConv", "import DenseGCNConv as GCN")
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", layers, imported)
    train(mine, tmp_path / "run", "--keep-checkpoints")
    agent = load(mine).load_agent(tmp_path / "run", "checkpoints/0.pt")
    weight = agent.encoder.graph_layers[0].lin.weight
    torch.testing.assert_close(weight.T @ weight, 2 * torch.eye(32), atol=1e-4, rtol=0)


def test_weights_of_another_shape_are_named(tmp_path):
    mine = edited(
        "ppo_gnn_domain",
        tmp_path / "mine.py",
        ("SAGEConv(32, 64), DenseSAGEConv(64", "SAGEConv(32, 8), DenseSAGEConv(8"),
    )
    with pytest.raises(
        SystemExit, match="(?s)does not fit.*size mismatch for encoder.graph_layers"
    ):
        load(mine).load_agent(ROOT / "tests" / "fixtures" / "format1_optional", check=False)


def test_a_bug_in_an_edit_shows_its_traceback(tmp_path):
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", before(LOSS, "    loss = los"))
    result = run(mine, *tiny(mine))
    assert result.code == 1 and "in ppo_loss" in result.err and "NameError" in result.err


@pytest.mark.parametrize(
    ("size", "made"),
    [
        (9, "gym.make(env_id, agent_view_size=9)"),
        (5, "__import__('minigrid').wrappers.ViewSizeWrapper(gym.make(env_id), 5)"),
    ],
)
def test_another_view_in_make_env_is_followed_or_named(tmp_path, size, made):
    change = ("gym.make(name, disable_env_checker=True, **options)", made)
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", change)
    assert_refused(run(mine, *tiny(mine)), "--view-size")
    train(mine, tmp_path / "run", "--view-size", size)
    assert random_views(load(mine), view_size=size).shape[1:] == (size, size, 3)


@pytest.mark.parametrize(("flags", "share"), [([], 1), (["--anneal-lr"], 1 / 6)])
def test_each_parameter_group_keeps_its_own_rate(tmp_path, flags, share):
    groups = (
        "[dict(params=agent.actor.parameters(), lr=0.6), dict(params=agent.critic.parameters())]"
    )
    change = (OPTIMIZER, f"torch.optim.Adam({groups}, 0.06)\n")
    train(edited("ppo_gnn_domain", tmp_path / "mine.py", change), tmp_path / "run", *flags)
    saved = torch.load(tmp_path / "run" / "checkpoint.pt")["kept"]["optimizer"]["param_groups"]
    assert [group["lr"] for group in saved] == pytest.approx([0.6 * share, 0.06 * share])


def test_the_marked_places_take_a_bonus_and_a_loss(tmp_path):
    bonus = ("rewards[t, i] = reward\n", "rewards[t, i] = reward + 100\n")
    loss = before(LOSS, "    stats['mine'] = (values > 0).sum()")
    train(edited("ppo_gnn_domain", tmp_path / "mine.py", bonus, loss), tmp_path / "run")
    shown = scalars(tmp_path / "run")
    assert len(shown["losses/mine"]) == 6 and shown["losses/value_loss"][0][1] > 1000
    assert table(tmp_path / "run", "episodes")["return"].max() <= 1
    assert weights(tmp_path / "run")["critic.4.bias"] > 0


def test_a_shaped_reward_reaches_no_evaluation(tmp_path):
    shaping = "    env = gym.wrappers.TransformReward(env, lambda r: r + 0.01)"
    edited("ppo_gnn_domain", tmp_path / "mine.py", before("    # EDIT: one that shapes", shaping))
    shutil.copy(ROOT / "ppo_gnn_domain.py", tmp_path / "ours.py")
    for name in "mine", "ours":
        train(tmp_path / f"{name}.py", tmp_path / name, *EMPTY, "--eval-episodes", 8)
    mine, ours = (table(tmp_path / name, "evals").query("step == 0") for name in ("mine", "ours"))
    assert mine.equals(ours) and 0 < mine["success"].mean() < 1


def test_a_wrapper_that_ends_episodes_too_late_is_named(tmp_path):
    plain = "make_env(args, task_of(args, phase))"
    change = (plain, f"gym.wrappers.TimeLimit({plain}, 1)")
    mine = edited("ppo_cnn_task", tmp_path / "my_task.py", change)
    assert_refused(run(mine, *tiny(mine)), "must go inside make_env")
