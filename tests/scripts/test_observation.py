import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.core.constants import COLOR_TO_IDX, IDX_TO_COLOR, IDX_TO_OBJECT, OBJECT_TO_IDX
from minigrid.wrappers import OneHotPartialObsWrapper

from samples import random_views

THINGS = ["door", "key", "ball", "box"]


def marked(script, mission):
    return {
        (IDX_TO_OBJECT[kind], IDX_TO_COLOR[colour])
        for kind, colour in np.argwhere(script.named_objects(mission))
    }


@pytest.mark.parametrize(
    ("mission", "expected"),
    [
        ("", set()),
        ("traverse the rooms on your left", set()),
        ("go to the red door", {("door", "red")}),
        ("get to the green goal square", {("goal", "green")}),
        ("avoid the lava and get to the green goal square", {("goal", "green")}),
        ("go to the red ball without touching the blue box", {("ball", "red")}),
        ("pick up a key", {("key", colour) for colour in COLOR_TO_IDX}),
        ("go to the green object", {(thing, "green") for thing in THINGS}),
        ("pick up the yellow key from the grey room", {("key", "yellow")}),
        ("put the blue ball near the purple box", {("ball", "blue"), ("box", "purple")}),
    ],
)
def test_what_a_mission_names(script, mission, expected):
    assert marked(script, mission) == expected


@pytest.mark.parametrize("env_id", ["MiniGrid-GoToDoor-8x8-v0", "MiniGrid-GoToObject-8x8-N2-v0"])
def test_the_mission_plane_marks_the_cell_that_pays(script, env_id):
    env, visible = script.make_env(script.Args(observe_mission=True), env_id), 0
    for seed in range(30):
        view, _ = env.reset(seed=seed)
        place = env.unwrapped.relative_coords(*env.unwrapped.target_pos)
        assert np.argwhere(view[..., 3]).tolist() == ([list(place)] if place else [])
        visible += place is not None
    assert 5 < visible < 30


def test_the_mission_plane_is_worked_out_before_relabelling(domain_script):
    args, env_id = domain_script.Args(observe_mission=True), "MiniGrid-GoToObject-8x8-N2-v0"
    envs = [domain_script.make_eval_env(args, env_id, domain) for domain in domain_script.DOMAINS]
    original, switched, unseen = (
        np.array([env.reset(seed=seed)[0] for seed in range(10)]) for env in envs
    )
    assert original[..., 3].any() and (original != switched).any()
    assert (original[..., 3] == switched[..., 3]).all() and (
        original[..., 3] == unseen[..., 3]
    ).all()


def test_onehot_is_minigrids_own(script):
    env_id = "MiniGrid-DoorKey-6x6-v0"
    view = script.make_env(script.Args(), env_id).reset(seed=3)[0]
    expected = OneHotPartialObsWrapper(gym.make(env_id)).reset(seed=3)[0]["image"]
    assert (
        script.to_planes(torch.as_tensor(view)[None], "onehot")[0].permute(1, 2, 0).numpy()
        == expected
    ).all()


def test_scaled_divides_the_ids_and_leaves_the_mission(script):
    views = random_views(script, observe_mission=True)
    ids, scaled = (script.to_planes(views, features) for features in ("ids", "scaled"))
    assert (
        scaled[:, :3].equal(ids[:, :3] / 255) and scaled[:, 3].equal(ids[:, 3]) and ids[:, 3].any()
    )


def relabelled(views, rng):
    kinds = np.arange(len(OBJECT_TO_IDX))
    kinds[2:10] = rng.permutation(kinds[2:10])  # all but unseen, empty and agent
    result, colours = views.numpy().copy(), rng.permutation(len(COLOR_TO_IDX))
    objects = result[..., 0] > 1
    result[objects, 0], result[objects, 1] = kinds[result[objects, 0]], colours[result[objects, 1]]
    return torch.as_tensor(result)


@pytest.mark.parametrize("features", ["relational", "ids", "onehot"])
def test_proposition_1_holds_for_relational_features_alone(script, features):
    env_ids = [
        "Empty-8x8",
        "GoToDoor-8x8",
        "GoToObject-8x8-N2",
        "KeyCorridorS3R3",
        "LavaCrossingS9N2",
    ]
    views = torch.cat(
        [random_views(script, f"MiniGrid-{x}-v0", 8, observe_mission=True) for x in env_ids]
    )
    agent, rng = (
        script.Agent(script.Args(features=features, observe_mission=True)),
        np.random.default_rng(1),
    )
    logits = agent(views)[0]
    assert len(logits.unique(dim=0)) > 10  # it does look at its input
    for _ in range(10):
        assert agent(relabelled(views, rng))[0].equal(logits) == (features == "relational")


def test_relational_features_of_a_view_worked_out_by_hand(script):
    view = torch.tensor([1, 0, 0], dtype=torch.uint8).repeat(1, 7, 7, 1)
    view[0, 2, 3], view[0, 2, 4], view[0, 5, 5] = torch.tensor(
        [[4, 0, 2], [4, 0, 1], [4, 2, 1]]
    )  # red, red, blue door
    cell = script.to_planes(view, "relational")[0, :, 2, 3]
    assert cell.tolist() == pytest.approx([0, 0, 2, 1 / 3, 1 / 2, 0, 0, 0, 0, 1, 1, 0, 0, 0])
