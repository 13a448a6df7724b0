"""Our own tasks: each layout can be won, and only by what its description says."""

import copy
from collections import deque

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env
from minigrid.core.actions import Actions
from minigrid.core.constants import DIR_TO_VEC
from minigrid.core.world_object import Ball, Door

import ppo_gnn_domain

MATCH = "envs.match:Match-v0"
CHAIN = "envs.chain:Chain-v0"
ALL_COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")


def doors(world):
    return [cell for cell in world.grid.grid if isinstance(cell, Door)]


def try_door(world, door):
    """Walk to it by a shortest way, and toggle. Gives the last step's reward and its two ends."""
    start = (*world.agent_pos, world.agent_dir)
    ways = {start: []}
    waiting = deque([start])
    while True:
        x, y, facing = place = waiting.popleft()
        ahead = (x + DIR_TO_VEC[facing][0], y + DIR_TO_VEC[facing][1])
        if world.grid.get(*ahead) is door:
            return [world.step(x) for x in [*ways[place], Actions.toggle]][-1][1:4]
        moves = {Actions.left: (x, y, (facing - 1) % 4), Actions.right: (x, y, (facing + 1) % 4)}
        if world.grid.get(*ahead) is None:
            moves[Actions.forward] = (*ahead, facing)
        for action, reached in moves.items():
            if reached not in ways:
                ways[reached] = [*ways[place], action]
                waiting.append(reached)


def leads_on(world, door):
    """From what can be seen: whether it yields the ball, or a key that has a door."""
    content = world.grid.get(door.cur_pos[0], door.cur_pos[1] - 1)
    return isinstance(content, Ball) or content.color in [x.color for x in doors(world)]


@pytest.mark.parametrize("env_id", [MATCH, CHAIN])
def test_gymnasium_accepts_it(env_id):
    check_env(gym.make(env_id).unwrapped, skip_render_check=True)


@pytest.mark.parametrize("size", [4, 6, 8])
def test_only_the_door_of_the_keys_colour_pays(size):
    world = gym.make(MATCH, size=size).unwrapped
    for seed in range(25):
        view = world.reset(seed=seed)[0]["image"]
        assert tuple(view[3, 6]) == world.carrying.encode()
        assert len({door.color for door in doors(world)}) == 4
        for i, door in enumerate(doors(world)):
            attempt = copy.deepcopy(world)
            reward, terminated, truncated = try_door(attempt, doors(attempt)[i])
            assert terminated and not truncated
            assert (reward > 0) == (door.color == world.carrying.color)


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5])
def test_each_chain_can_be_won_and_has_one_dead_end(length):
    world = gym.make(CHAIN, length=length, colours=ALL_COLOURS).unwrapped
    for seed in range(25):
        world.reset(seed=seed)
        dead_ends = 0
        for opened in range(1, length + 1):
            fitting = [door for door in doors(world) if door.color == world.carrying.color]
            for door in [door for door in fitting if not leads_on(world, door)]:
                attempt = copy.deepcopy(world)
                assert try_door(attempt, attempt.grid.get(*door.cur_pos)) == (0, True, False)
                dead_ends += 1
            (right,) = [door for door in fitting if leads_on(world, door)]
            reward, terminated, truncated = try_door(world, right)
            assert (reward > 0) == terminated == (opened == length) and not truncated
        assert dead_ends == 1


def test_a_lock_of_another_colour_stays_shut():
    world = gym.make(CHAIN, length=3).unwrapped
    world.reset(seed=0)
    key = world.carrying
    door = next(door for door in doors(world) if door.color != key.color)
    assert try_door(world, door) == (0, False, False)
    assert door.is_locked and world.carrying is key


def test_a_chain_has_the_lengths_and_colours_that_it_is_given():
    colours = {"grey", "red", "blue"}
    world = gym.make(CHAIN, colours=tuple(colours)).unwrapped
    layouts = [world.reset(seed=seed) and doors(world) for seed in range(30)]
    assert {len(own) - 1 for own in layouts} == {1, 2}
    assert {door.color for own in layouts for door in own} == colours


@pytest.mark.parametrize(
    ("env_id", "options", "cause"),
    [
        (CHAIN, {"length": 5}, "6 or more"),
        (CHAIN, {"length": 0}, "length"),
        (CHAIN, {"colours": ("red", "blue", "pink")}, "colours"),
        (MATCH, {"colours": ("red",) * 4}, "4 or more"),
        (MATCH, {"size": 3}, "size"),
    ],
)
def test_arguments_that_make_no_layout_are_refused(env_id, options, cause):
    with pytest.raises(ValueError, match=cause):
        gym.make(env_id, **options)


@pytest.mark.parametrize(
    ("domain", "options"),
    [("original", {"prob": 0}), ("switched", {"prob": 1}), ("unseen", {"unseen": True})],
)
def test_switched_shows_what_the_domain_scripts_show(domain, options):
    args = ppo_gnn_domain.Args()
    theirs = ppo_gnn_domain.make_eval_env(args, args.env_id, domain)
    ours = gym.make("envs.switched:Switched-v0", **options)
    assert (ours.reset(seed=3)[0] == theirs.reset(seed=3)[0]).all()
    for action in [2] * 5 + [1] + [2] * 5:
        view, reward, *_ = ours.step(action)
        their_view, their_reward, *_ = theirs.step(action)
        assert (view == their_view).all() and reward == their_reward
    assert reward > 0.9
