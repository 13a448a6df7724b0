"""The recipe `reuse` saves passes, and changes nothing but rounding."""

import numpy as np
import torch

from samples import random_batch, random_views, rollout


def batch_sizes(agent):
    sizes = []
    agent.encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def test_encoding_each_view_once_gives_the_plain_loss_and_gradients(script, make):
    batch = random_batch(script, random_views(script, count=10)[torch.randint(10, (50,))])
    args = script.Args(num_minibatches=1, update_epochs=1)
    agent = script.Agent(args)
    sizes = batch_sizes(agent)
    frozen = torch.optim.SGD(agent.parameters(), lr=0)
    results = []
    for code in make("reuse", script.__name__), script:
        losses = code.update(args, agent, frozen, batch, np.random.default_rng(0))
        results.append([losses, [parameter.grad.clone() for parameter in agent.parameters()]])
    assert sizes == [16, 50]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_outputs_are_reused_within_a_rollout_and_never_beyond_it(script, make):
    variant = make("reuse", script.__name__)
    args = script.Args()
    agent = script.Agent(args)
    sizes = batch_sizes(agent)
    batches = []
    passes = []
    for code in script, variant, variant:
        envs = [script.make_env(args, "MiniGrid-Empty-5x5-v0")]
        batches.append(tuple(rollout(code, args, agent, envs, 50)[0]))
        passes.append(len(sizes))
        sizes.clear()
    assert passes[0] == 51 > 2 * passes[1] == 2 * passes[2] > 0
    torch.testing.assert_close(batches[1], batches[0], rtol=0, atol=0)
