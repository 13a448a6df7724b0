"""The race's rules. No test here depends on how fast anything is."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import race

TASK = "Empty-Random-5x5"


@pytest.mark.parametrize("setup", race.SETUPS)
def test_each_rival_has_our_quick_view(setup):
    model = race.SETUPS[setup]("MiniGrid-DoorKey-5x5-v0", 1)
    worlds = model.env.get_attr("unwrapped")
    assert {world.gen_obs.func for world in worlds} == {race.OURS["solver"].fast_view}


def test_the_one_hot_cells_hold_the_whole_view():
    observation, _ = gym.make("MiniGrid-DoorKey-8x8-v0").reset(seed=0)
    parts = np.split(race.one_hot(observation).reshape(7, 7, 20), [11, 17], axis=2)
    assert all((part.sum(2) == 1).all() for part in parts)
    assert (np.stack([part.argmax(2) for part in parts], axis=2) == observation["image"]).all()


def test_a_target_needs_a_hundred_episodes():
    judge = race.Judge(0.9, np.inf)
    judge.watch(50, [{"episode": {"r": 1.0}}] * 89 + [{}])
    with pytest.raises(race.Over):
        judge.watch(5, [{"episode": {"r": 1.0}}])
    assert judge.result()[:2] == (True, 55)


def test_the_search_finds_the_least_total_although_it_stops_losers(monkeypatch, tmp_path):
    needs = {"first": (3, 3), "lucky": (1, 9), "slow": (20, 1), "best": (4, 1), "never": (99, 99)}
    monkeypatch.setattr(race, "SETUPS", needs)
    spent = []

    def timed(path, task, seed, setup, seconds):
        spent.append(min(needs[setup][race.SEARCH_SEEDS.index(seed)], seconds))
        return spent[-1]

    monkeypatch.setattr(race, "timed", timed)
    assert race.search(tmp_path, TASK) == "best" and max(spent) < 7


@pytest.mark.parametrize("agent", [*race.OURS, "one-hot"])
def test_a_run_gets_one_row_when_its_time_is_up(tmp_path, agent):
    path = tmp_path / "race.csv"
    assert race.timed(path, TASK, 1, agent, 0) == race.timed(path, TASK, 1, agent, 0)
    (row,) = pd.read_csv(path).itertuples()
    assert (row.agent, row.reached) == (agent, False) and row.steps > 0
