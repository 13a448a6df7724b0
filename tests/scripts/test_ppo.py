import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.logger import configure

import faults
from harness import assert_refused, run, scalars, table, tiny, train, weights
from samples import gradients, random_batch, random_views, rollout
from sb3_baseline import make_model


class Counter(gym.Env):
    """Shows its step count, pays nothing, and ends after `length` steps in the given way."""

    def __init__(self, length, terminated, truncated):
        self.length, self.ending = length, (terminated, truncated)

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.zeros((7, 7, 3), np.uint8), {}

    def step(self, action):
        self.t += 1
        return (
            np.full((7, 7, 3), self.t, np.uint8),
            0.0,
            *(self.ending if self.t == self.length else (False,) * 2),
            {},
        )


class Oracle(torch.nn.Linear):
    """A fixed policy, whose value is the number on the view."""

    def __init__(self, probabilities=(0.5, 0.5)):
        super().__init__(1, 1)
        self.logits = torch.tensor(probabilities).log() + 3

    def forward(self, views):
        return self.logits.expand(len(views), -1), torch.as_tensor(views)[:, 0, 0, 0].float()


def counters(count, *settings):
    return [gym.wrappers.RecordEpisodeStatistics(Counter(*settings)) for _ in range(count)]


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 1.8), (True, False, 0), (True, True, 0)]
)
def test_a_time_limit_is_bootstrapped_and_nothing_leaks_across_an_end(
    script, terminated, truncated, target
):
    args = script.Args(gamma=0.9, gae_lambda=1)
    batch, _ = rollout(script, args, Oracle(), counters(1, 2, terminated, truncated), steps=5)
    cut_short = 0.9 * 1  # the rollout ends on a view of value 1
    assert batch.returns.tolist() == pytest.approx(
        [0.9 * target, target, 0.9 * target, target, cut_short], abs=1e-6
    )


def test_each_environment_gets_its_own_value_at_a_time_limit(script):
    envs = counters(1, 3, False, True) + counters(1, 2, False, True) + counters(1, 2, True, False)
    batch, _ = rollout(script, script.Args(gamma=1, gae_lambda=0), Oracle(), envs, steps=4)
    assert batch.returns.view(4, 3).T.tolist() == [[1, 2, 3, 1], [1, 2, 1, 2], [1, 0, 1, 0]]


def test_no_filler_step_follows_an_episode(script):
    batch, episodes = rollout(
        script, script.Args(), Oracle(), counters(2, 3, True, False), steps=12
    )
    assert [episode["episode"]["l"] for episode in episodes] == [3] * 8
    assert batch.views[:, 0, 0, 0].tolist() == [0, 0, 1, 1, 2, 2] * 4


def test_episodes_that_end_together_are_all_kept(script):
    _, episodes = rollout(script, script.Args(), Oracle(), counters(8, 3, True, False), steps=4)
    assert [episode["step"] for episode in episodes] == [24] * 8


def test_actions_follow_the_policy(script):
    probabilities = torch.tensor([0.1, 0.6, 0.3])
    batch, _ = rollout(
        script,
        script.Args(),
        Oracle(probabilities.tolist()),
        counters(8, 3, True, False),
        steps=500,
    )
    torch.testing.assert_close(batch.actions.bincount() / 4000, probabilities, atol=0.025, rtol=0)
    torch.testing.assert_close(batch.log_probs, probabilities.log()[batch.actions])


def test_advantages_equal_those_of_stable_baselines3(script):
    args, rng = script.Args(num_envs=4, num_steps=30), np.random.default_rng(0)
    rewards, values, final_values = rng.normal(size=(3, 31, 4)).astype(np.float32)
    terminated, truncated = rng.random((2, 30, 4)) < 0.15
    ended, timeout = terminated | truncated, truncated & ~terminated
    next_values = np.where(timeout, final_values[:30], values[1:])
    ours = script.gae(args, rewards[:30], values[:30], next_values, terminated, ended)

    buffer = make_model(script.ENCODER, "MiniGrid-Empty-5x5-v0", args).rollout_buffer
    buffer.rewards[:] = (
        rewards[:30] + args.gamma * final_values[:30] * timeout
    )  # as its collect_rollouts does
    buffer.values[:], buffer.episode_starts[1:] = values[:30], ended[:-1]
    buffer.compute_returns_and_advantage(torch.as_tensor(values[30]), ended[-1])
    np.testing.assert_allclose(ours, buffer.advantages, atol=1e-5)


def stable_baselines3_twin(script, args, agent):
    """Its model with our weights, and its parameters in the order of ours."""
    model = make_model(script.ENCODER, "MiniGrid-Empty-5x5-v0", args)
    policy, sage = (
        model.policy,
        {"rel.weight": "l.weight", "root.weight": "r.weight", "root.bias": "l.bias"},
    )
    theirs = []
    for name, _ in agent.encoder.named_parameters():
        start, marker, end = name.partition("lin_")
        theirs.append(policy.features_extractor.get_parameter(start + marker + sage.get(end, "")))
    for part in (
        policy.mlp_extractor.policy_net,
        policy.action_net,
        policy.mlp_extractor.value_net,
        policy.value_net,
    ):
        theirs += part.parameters()
    assert len(theirs) == len(list(policy.parameters()))
    for target, source in zip(theirs, agent.parameters(), strict=True):
        target.data.copy_(source)
    return model, theirs


@pytest.mark.parametrize("norm_adv", [False, True])
def test_loss_and_gradients_equal_those_of_stable_baselines3(script, norm_adv):
    args = script.Args(
        num_envs=1,
        num_steps=64,
        num_minibatches=1,
        update_epochs=1,
        learning_rate=0,
        max_grad_norm=1e9,
        norm_adv=norm_adv,
    )
    agent, batch = script.Agent(args), random_batch(script, random_views(script, count=64))
    agent.actor[-1].weight.data *= 30
    loss, stats = script.ppo_loss(args, agent, batch)

    model, their_parameters = stable_baselines3_twin(script, args, agent)
    buffer = model.rollout_buffer
    buffer.observations[:, 0], buffer.actions[:, 0, 0] = (
        batch.views.permute(0, 3, 1, 2),
        batch.actions,
    )
    buffer.log_probs[:, 0], buffer.advantages[:, 0], buffer.returns[:, 0] = batch[2:]
    buffer.full = True
    model.set_logger(configure(format_strings=[]))
    model.train()
    logged = model.logger.name_to_value
    assert 0.2 < stats["clipfrac"] == logged["train/clip_fraction"] < 0.9
    assert loss.item() == pytest.approx(logged["train/loss"], rel=1e-5)
    assert stats["approx_kl"].item() == pytest.approx(logged["train/approx_kl"], rel=1e-4)
    assert model.normalize_advantage == norm_adv
    torch.testing.assert_close(
        gradients(loss, agent), [p.grad for p in their_parameters], atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("script", ["ppo_gnn_domain"], indirect=True)
def test_a_short_run_learns_a_small_task(script, tmp_path):
    """Another CPU's rounding acts like another seed, so the margins hold across seeds."""
    flag = "--env-id" if script.EXPERIMENT == "domain" else "--env-ids"
    sizes = "--num-steps 32 --num-minibatches 2 --total-timesteps 16384 --phase-steps 16384"
    sizes += " --learning-rate 5e-4 --gamma 0.9 --ent-coef 0.01 --norm-adv"
    assert (
        run(
            script,
            flag,
            "MiniGrid-Empty-5x5-v0",
            *sizes.split(),
            "--no-cuda",
            "--run-dir",
            tmp_path,
        ).code
        == 0
    )
    before, after = table(tmp_path, "evals").query("domain == 'original'")["return"]
    assert before < 0.4 and after > 0.6


@pytest.mark.parametrize(
    ("flags", "sixths"), [([], [6] * 6), (["--anneal-lr"], [6, 5, 4, 3, 2, 1])]
)
def test_the_learning_rate_is_constant_or_falls_over_the_whole_run(
    script, finished_run, tmp_path, flags, sixths
):
    train(script, tmp_path, *flags)
    assert [rate for _, rate in scalars(tmp_path)["charts/learning_rate"]] == pytest.approx(
        np.array(sixths) * 2.5e-4 / 6
    )
    assert weights(tmp_path)["actor.0.weight"].equal(weights(finished_run)["actor.0.weight"]) == (
        not flags
    )


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(script, tmp_path):
    result = run(
        script,
        *tiny(script),
        "--run-dir",
        tmp_path,
        prepare=faults.at("ppo_loss", 8, faults.nan_loss),
    )
    assert_refused(result, "non-finite")
    assert (
        torch.load(tmp_path / "checkpoint.pt")["step"] == 64
        and not (tmp_path / "finished").exists()
    )
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())
