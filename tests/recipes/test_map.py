"""The map knows the agent's place and what it has seen, from its views and actions alone."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.core.constants import OBJECT_TO_IDX
from PIL import Image

import ppo_gnn_domain
from harness import ROOT, run, train

LEFT, RIGHT, FORWARD = range(3)
FAMILIES = {
    spec.entry_point: env_id
    for env_id, spec in gym.registry.items()
    if env_id.startswith("MiniGrid-") and "WFC" not in env_id and "Dynamic" not in env_id
}
WALKED, FRONTIER = 20, 21  # after 11 types, 6 colours and 3 states


class Blind(gym.Wrapper):
    """Gives no way to the world."""

    unwrapped = None


@pytest.fixture
def variant(make):
    return make("map", "ppo_cnn_task")


@pytest.mark.parametrize("look", ["original", "unseen"])
def test_its_place_and_cells_are_minigrids_in_every_family(variant, look):
    rng = np.random.default_rng(0)
    assert len(FAMILIES) > 20
    for env_id in [*FAMILIES.values(), "BabyAI-GoToObjMaze-v0"]:
        inner = ppo_gnn_domain.make_eval_env(ppo_gnn_domain.Args(), env_id, look)
        env, world, ended = variant.Mapper(Blind(inner), coef=0), inner.unwrapped, True
        for step in range(150):
            if ended:
                env.reset(seed=step)
                first = world.agent_dir
                walked = set()
            walked.add(tuple(world.agent_pos))
            offsets = np.argwhere(env.cells & env.walked) - (env.x, env.y)
            right, ahead = np.array([(0, 1), (-1, 0), (0, -1), (1, 0)])[[first, first - 1]]
            places = world.agent_pos + offsets[:, :1] * right - offsets[:, 1:] * ahead
            assert set(map(tuple, places)) == walked, env_id
            assert (first + env.heading) % 4 == world.agent_dir
            ended = any(env.step(int(rng.choice([0, 1, 2, 2, 2, 2, 3, 4, 5])))[2:4])


def bits_of(variant, view):
    return variant.map_bits(torch.as_tensor(view[None, ..., 3:6]))[0].numpy() > 0


@pytest.mark.parametrize("size", [8, 40])
def test_what_is_behind_the_agent_stays_on_the_map(variant, size):
    env = variant.make_env(variant.Args(), f"MiniGrid-Empty-8x8-v0@size={size}")
    env.reset(seed=0)
    for action in [*[FORWARD] * (size - 3), RIGHT, *[FORWARD] * (size - 5), RIGHT, RIGHT]:
        view = env.step(action)[0]
    bits = bits_of(variant, view)
    assert not (view[..., 0] == OBJECT_TO_IDX["goal"]).any()
    assert np.argwhere(bits[..., OBJECT_TO_IDX["goal"]]).tolist() == [[3, 5]]  # two cells behind
    assert bits[3, 3, WALKED] and not bits[3, 4, WALKED]
    assert bits[..., FRONTIER].any() == (size == 40)


def test_only_new_cells_pay_and_the_log_does_not_see_it(variant):
    env = variant.make_env(variant.Args(explore_coef=1), "MiniGrid-Empty-8x8-v0@max_steps=8")
    env.reset(seed=0)
    steps = [env.step(LEFT) for _ in range(8)]
    assert [step[1] ** 2 for step in steps] == pytest.approx([33, 30, 21] + [0] * 5)
    assert steps[-1][4]["episode"]["r"] == 0


def test_a_saved_agent_plays_and_its_film_has_the_map(variant, tmp_path):
    train(variant, tmp_path / "run", "--env-ids", "MiniGrid-DoorKey-5x5-v0@max_steps=9")
    result = run(ROOT / "tools" / "evaluate.py", tmp_path / "run", "--video", tmp_path / "gifs")
    assert result.code == 0 and not result.err
    assert [Image.open(path).width for path in tmp_path.glob("gifs/*")] == [4 * 256]
