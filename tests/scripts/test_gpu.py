import json

import pytest
import torch

from faults import at, kill
from harness import assert_same_run, run, tiny, train
from samples import gradients, random_batch, random_views

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("features", ["ids", "relational"])
def test_loss_and_gradients_equal_the_cpus(script, features, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    args, batch = script.Args(features=features), random_batch(script, random_views(script))
    agent = script.Agent(args)
    loss, _ = script.ppo_loss(args, agent, batch)
    expected = [loss, *gradients(loss, agent)]
    loss, _ = script.ppo_loss(
        args, agent.cuda(), script.Rollout(*(column.cuda() for column in batch))
    )
    torch.testing.assert_close(
        [loss, *gradients(loss, agent)], expected, check_device=False, atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_a_killed_gpu_run_ends_as_an_unbroken_one(script, tmp_path, precision):
    flags = "--cuda", "--precision", precision
    train(script, tmp_path / "whole", *flags)
    assert run(
        script, *tiny(script), *flags, "--run-dir", tmp_path / "cut", prepare=at("update", 4, kill)
    ).code
    train(script, tmp_path / "cut", *flags, "--resume")
    assert json.loads((tmp_path / "cut" / "config.json").read_text())["device"] == "cuda"
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_gpu_run_goes_on_on_the_cpu(script, tmp_path):
    train(script, tmp_path, "--cuda", "--total-timesteps", 64)
    assert all(parameter.is_cpu for parameter in script.load_agent(tmp_path).parameters())
    train(script, tmp_path, "--resume")
    assert torch.load(tmp_path / "checkpoint.pt")["step"] == 192


def test_a_minibatch_never_waits_for_the_gpu(script):
    args = script.Args()
    agent = script.Agent(args).cuda()
    batch = script.Rollout(
        *(column.cuda() for column in random_batch(script, random_views(script)))
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        script.ppo_loss(args, agent, batch)[0].backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in agent.parameters())
