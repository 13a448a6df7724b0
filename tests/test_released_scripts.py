"""A program written against the first release of the scripts. Add to it, but never change it."""

import dataclasses
import inspect
import json
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image
from tqdm import tqdm

DOOR = "MiniGrid-GoToDoor-5x5-v0"
SIGNATURES = {
    "require": "condition message",
    "full_env_id": "flag env_id",
    "check_args": "args",
    "parse_args": "",
    "derive_seed": "seed purpose phase index",
    "check_experiment": "args",
    "schedule": "args",
    "make_train_env": "args phase",
    "make_eval_env": "args env_id domain",
    "fast_view": "world",
    "named_objects": "mission",
    "make_env": "args env_id",
    "relational_features": "kind colour state",
    "to_planes": "views features",
    "Encoder": "args channels",
    "initialise": "module gain",
    "head": "outputs gain",
    "Agent": "args precision",
    "consult": "agent views known",
    "forward_distinct": "agent views",
    "Batch": "views actions log_probs advantages returns",
    "gae": "args rewards values next_values terminated ended",
    "collect_rollout": "args agent envs views steps rng",
    "ppo_loss": "args agent batch",
    "update": "args agent optimizer batch rng",
    "play": "agent envs seed",
    "evaluate": "args agent step",
    "record_video": "agent env seed path",
    "read_config": "run_dir",
    "read_checkpoint": "path agent",
    "load_agent": "run_dir checkpoint",
    "write_atomically": "path data",
    "Run": "args agent optimizer",
    "train_phase": "args agent optimizer run bar",
    "device_and_precision": "args",
    "main": "",
}
FIELDS = """
    exp_name seed cuda torch_deterministic precision track capture_video run_dir resume
    keep_checkpoints {experiment} {encoder} features observe_mission phase_steps eval_episodes
    learning_rate anneal_lr num_envs num_steps gamma gae_lambda num_minibatches update_epochs
    clip_coef ent_coef vf_coef max_grad_norm
"""
OWN_FIELDS = {
    "domain": "env_id total_timesteps switch_prob switch_every switch_start relabel",
    "task": "env_ids total_timesteps",
    "gnn": "graph readout",
    "cnn": "",
}


def small(script, **flags):
    env = {"env_id": DOOR} if script.EXPERIMENT == "domain" else {"env_ids": (DOOR,)}
    sizes = dict(num_envs=2, num_steps=16, phase_steps=32, total_timesteps=64, eval_episodes=2)
    return script.Args(cuda=False, update_epochs=1, **env, **sizes, **flags)


def learner(script, args):
    agent = script.Agent(args)
    return agent, torch.optim.Adam(agent.parameters(), args.learning_rate)


def test_names_and_order_of_arguments(script):
    for name, released in SIGNATURES.items():
        parameters = list(inspect.signature(getattr(script, name)).parameters.values())
        count = len(released.split())
        assert [parameter.name for parameter in parameters[:count]] == released.split()
        assert all(added.default is not added.empty for added in parameters[count:]), name

    own = dict(experiment=OWN_FIELDS[script.EXPERIMENT], encoder=OWN_FIELDS[script.ENCODER])
    released = FIELDS.format(**own).split()
    assert [field.name for field in dataclasses.fields(script.Args)][: len(released)] == released


def test_constants(script):
    assert script.SOURCE == script.SCRIPT.read_bytes() and len(script.SHA256) == 64
    assert script.TYPES == dict(wall=2, floor=3, door=4, key=5, ball=6, box=7, goal=8, lava=9)
    assert script.DOMAINS[0] == "original" and script.FORMAT >= 1 and "torch" in script.PACKAGES
    assert script.LOGS == {
        "episodes": "step,phase,env_id,switched,return,length",
        "evals": "step,env_id,domain,episodes,return,success",
    }


def test_settings(script, monkeypatch):
    script.require(True, "unsaid")
    with pytest.raises(SystemExit, match="error: said"):
        script.require(False, "said")
    assert script.full_env_id("--env-id", DOOR.removesuffix("-v0")) == DOOR

    args = small(script)
    args.total_timesteps = 65
    script.check_experiment(args)
    script.check_args(args)
    assert args.total_timesteps == 64 and script.schedule(args) == (DOOR,)
    assert script.device_and_precision(small(script, precision="bf16")) == ("cpu", "bf16")

    monkeypatch.setattr(sys, "argv", ["script", "--seed", "7"])
    assert script.parse_args().run_dir.startswith(f"runs/MiniGrid-Empty-8x8-v0__{script.__name__}")
    assert script.derive_seed(1, "layout") == script.derive_seed(1, "layout", 0, 0)
    assert script.derive_seed(1, "layout", phase=2, index=3) == 10725892650904926658


def test_environments_and_inputs(script):
    args = small(script, observe_mission=True)
    for env in script.make_train_env(args, 0), script.make_eval_env(args, DOOR, "original"):
        assert env.reset(seed=0)[0].shape == env.observation_space.shape == (7, 7, 4)

    plain = gym.make(DOOR)
    obs, _ = plain.reset(seed=0)
    np.testing.assert_equal(script.fast_view(plain.unwrapped), obs)
    assert np.argwhere(script.named_objects("the red door")).tolist() == [[4, 0]]

    views = torch.as_tensor(obs["image"])[None]
    for features, channels in dict(ids=3, onehot=20, relational=14).items():
        assert script.to_planes(views, features).shape == (1, channels, 7, 7)
    planes = script.relational_features(*views.long().split(1, dim=3))
    assert [plane.shape[3] for plane in planes] == [1, 1, 1, 2, 9]


def test_domain_switch(domain_script):
    inner = domain_script.make_env(small(domain_script), DOOR)
    env = domain_script.DomainSwitch(inner, pairs=("wall:lava",), prob=1, every="step")
    view, _ = env.reset(seed=0)
    assert env.switched and env.types[2] == 9 and env.colours.tolist() == list(range(6))
    assert 9 in view[..., 0] and 2 not in view[..., 0]
    assert env.step(0)[4]["switched"] == 1


def test_networks(script):
    args = small(script)
    assert script.Encoder(args, 5)(torch.zeros(2, 5, 7, 7)).shape == (2, 128)
    assert script.head(3, 0.5)(torch.zeros(2, 128)).shape == (2, 3)
    weight = script.initialise(torch.nn.Linear(4, 4), gain=2).weight
    torch.testing.assert_close(weight @ weight.T, 4 * torch.eye(4))

    agent = script.Agent(args, precision="fp32")
    views = [script.make_env(args, DOOR).reset(seed=seed)[0] for seed in (0, 1, 0)]
    expected = agent(np.array(views))
    torch.testing.assert_close(
        script.forward_distinct(agent, torch.tensor(np.array(views))), expected
    )
    torch.testing.assert_close(list(map(torch.tensor, script.consult(agent, views, {}))), expected)
    hidden = agent.encoder(script.to_planes(torch.tensor(np.array(views)), agent.features))
    torch.testing.assert_close((agent.actor(hidden), agent.critic(hidden)[:, 0]), expected)


def test_a_training_loop_of_ones_own(script):
    args = small(script, gamma=0.5, gae_lambda=1)
    ones = np.ones((2, 1))
    never = np.zeros((2, 1), bool)
    assert script.gae(args, ones, 0 * ones, 0 * ones, never, never).tolist() == [[1.5], [1]]

    agent, optimizer = learner(script, args)
    envs = [script.make_train_env(args, 0) for _ in range(2)]
    views = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    rng = np.random.default_rng(0)
    batch, episodes = script.collect_rollout(args, agent, envs, views, 16, rng)
    assert [len(column) for column in batch] == [32] * 5
    assert episodes[0].keys() == {"r", "l", "t", "step", "switched"}
    assert 0 <= episodes[0]["r"] <= 1 and episodes[0]["step"] == 2 * episodes[0]["l"]

    loss, stats = script.ppo_loss(args, agent, script.Batch(*(column[:8] for column in batch)))
    names = "policy_loss value_loss entropy old_approx_kl approx_kl clipfrac".split()
    assert loss.requires_grad and set(names) <= stats.keys()
    logged = script.update(args, agent, optimizer, batch, rng)
    assert all(isinstance(logged[f"losses/{name}"], float) for name in names)


def test_evaluation(script, tmp_path):
    args = small(script)
    agent = script.Agent(args)
    envs = [script.make_eval_env(args, DOOR, "original") for _ in range(2)]
    returns = script.play(agent, envs, args.seed)
    rows, scalars = script.evaluate(args, agent, 5)
    assert rows[0] == (5, DOOR, "original", 2, returns.mean(), (returns > 0).mean())
    assert scalars[f"eval/{DOOR}/original/return"] == returns.mean()

    script.record_video(agent, envs[0], 1, tmp_path / "episode.gif")
    assert Image.open(tmp_path / "episode.gif").size == (320, 160)


def test_a_run_folder_kept_by_ones_own_program(script, tmp_path):
    args = small(script, run_dir=str(tmp_path))
    agent, optimizer = learner(script, args)
    run = script.Run(args, agent, optimizer)
    assert (run.dir, run.args, run.agent, run.optimizer) == (tmp_path, args, agent, optimizer)
    run.start()
    run.log("evals", [(0, DOOR, "original", 1, 0.5, 1.0)], {"mine": 1.0})
    script.train_phase(args, agent, optimizer, run, tqdm(disable=True))
    run.save()
    run.writer.close()
    run.lock.lock.release()

    written = (tmp_path / "evals.csv").read_text()
    assert written == f"{script.LOGS['evals']}\n0,{DOOR},original,1,0.5,1.0\n"
    assert run.step == 32 and run.logged["evals"][0] == len(written)
    assert run.config["script_sha256"] == script.SHA256
    assert script.read_config(tmp_path)["args"] == dataclasses.asdict(args)
    assert script.read_checkpoint(tmp_path / "checkpoint.pt", script.Agent(args))["step"] == 32
    torch.testing.assert_close(script.load_agent(str(tmp_path)).state_dict(), agent.state_dict())

    (tmp_path / "metrics.csv").write_text("my own file")
    again = script.Run(dataclasses.replace(args, resume=True), *learner(script, args))
    again.start()
    again.writer.close()
    assert again.step == 32 and (tmp_path / "metrics.csv").read_text() == "my own file"


def test_write_atomically(script, tmp_path):
    script.write_atomically(tmp_path / "new" / "a.json", b"[1]")
    script.write_atomically(tmp_path / "b.pt", {"step": 3})
    assert json.loads((tmp_path / "new" / "a.json").read_text()) == [1]
    assert torch.load(tmp_path / "b.pt") == {"step": 3}


def test_main(script, tmp_path, monkeypatch):
    flags = "--num-envs 2 --total-timesteps 16 --phase-steps 16 --eval-episodes 0 --no-cuda"
    monkeypatch.setattr(sys, "argv", ["script", *flags.split(), "--run-dir", str(tmp_path)])
    script.main()
    assert (tmp_path / "finished").exists()
