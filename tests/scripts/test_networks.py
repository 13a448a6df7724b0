import contextlib
from itertools import product

import pytest
import torch
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import grid, remove_self_loops

from harness import on_all_four
from samples import gradients, random_batch, random_views


@on_all_four
def test_parameter_counts_are_those_of_table_1(script):
    count = sum(parameter.numel() for parameter in script.Agent(script.Args()).parameters())
    assert count == {"gnn": 458_040, "cnn": 467_896}[script.ENCODER]


@pytest.mark.parametrize(
    ("graph", "count", "corner", "border"),
    [
        ("king", 144, {1, 5, 6}, {3, 4, 8, 13, 14}),
        ("rook", 80, {1, 5}, {4, 8, 14}),
        ("complete", 600, set(range(1, 25)), set(range(25)) - {9}),
        ("none", 0, set(), set()),
    ],
)
def test_edges(gnn_script, graph, count, corner, border):
    adjacency = gnn_script.Encoder(gnn_script.Args(graph=graph), 3).adjacency
    assert adjacency.sum() == count and adjacency.equal(adjacency.T) and adjacency.trace() == 0
    assert set(adjacency[0].nonzero().flatten().tolist()) == corner
    assert (
        set(adjacency[9].nonzero().flatten().tolist()) == border
    )  # 10 follows 9, but lies across the border


def test_node_i_stands_for_the_patch_at_i_div_5_and_i_mod_5(gnn_script):
    encoder, nodes = gnn_script.Encoder(gnn_script.Args(), 3), []
    encoder.graph_layers[0].register_forward_pre_hook(lambda _, inputs: nodes.append(inputs[0]))
    views = torch.rand(8, 7, 7, 3, requires_grad=True)
    encoder(gnn_script.to_planes(views, "ids"))
    for node in range(25):
        (gradient,) = torch.autograd.grad(nodes[0][:, node].sum(), views, retain_graph=True)
        cells = {tuple(cell) for cell in gradient.abs().sum((0, 3)).nonzero().tolist()}
        assert cells == set(product(range(node // 5, node // 5 + 3), range(node % 5, node % 5 + 3)))


@pytest.mark.parametrize("readout", ["flatten", "mean"])
def test_batched_encoder_equals_sageconv_on_each_graph_alone(gnn_script, readout):
    encoder = gnn_script.Encoder(gnn_script.Args(readout=readout), 3).double()
    planes, edges = (
        gnn_script.to_planes(random_views(gnn_script, count=5), "ids").double(),
        grid(5, 5)[0],
    )
    layers = [SAGEConv(32, 64).double(), SAGEConv(64, 128).double()]
    for sparse, dense in zip(layers, encoder.graph_layers, strict=True):
        sparse.lin_l.weight, sparse.lin_l.bias = dense.lin_rel.weight, dense.lin_root.bias
        sparse.lin_r.weight = dense.lin_root.weight

    def alone(one):
        nodes = encoder.stem(one).reshape(32, 25).T
        for layer in layers:
            nodes = layer(nodes, remove_self_loops(edges)[0]).relu()
        return encoder.readout(nodes.flatten() if readout == "flatten" else nodes.mean(0)).relu()

    ours, theirs = encoder(planes), torch.stack([alone(one) for one in planes])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        gradients(ours.square().sum(), encoder), gradients(theirs.square().sum(), encoder)
    )


def test_the_graph_is_built_once(gnn_script):
    agent, used = gnn_script.Agent(gnn_script.Args()), []
    for layer in agent.encoder.graph_layers:
        layer.register_forward_pre_hook(lambda _, inputs: used.append(inputs[1]))
    agent(random_views(gnn_script, count=3))
    assert len(used) == 2 and all(adjacency is agent.encoder.adjacency for adjacency in used)


def test_every_encoder_layer_starts_orthogonal_with_no_bias(script):
    for name, parameter in script.Agent(script.Args()).encoder.named_parameters():
        if name.endswith("bias"):
            assert not parameter.any()
        else:
            singular = torch.linalg.svdvals(parameter.flatten(1))
            torch.testing.assert_close(
                singular, torch.full_like(singular, 2**0.5), atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("features", ["ids", "scaled", "onehot", "relational"])
def test_networks_and_loss_stay_on_their_device(script, features, monkeypatch):
    """`meta` tensors hold no values, so this also fails if the loss reads one back to the host."""
    monkeypatch.setattr(torch, "autocast", lambda *_: contextlib.nullcontext())  # it has no `meta`
    args = script.Args(features=features, observe_mission=True)
    agent = script.Agent(args).to("meta")
    batch = random_batch(script, random_views(script, observe_mission=True))
    loss, stats = script.ppo_loss(
        args, agent, script.Rollout(*(column.to("meta") for column in batch))
    )
    assert all(tensor.is_meta for tensor in [loss, *stats.values(), *gradients(loss, agent)])
