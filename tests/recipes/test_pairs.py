"""Any two recipes train together, or are refused by name. Each one resumes exactly."""

from functools import cache
from itertools import combinations

import pytest

import recipe
from faults import at, kill
from harness import ROOT, SMALL_TASKS, assert_same_run, run, tiny, train, warnings_of

ENCODERS = {"attention", "edge_index", "objects", "cells", "projections", "small_cnn", "relations"}
SINGLE_VIEWS = {"ewc", "replay", "reservoir", "self_imitation"}
AT_SWITCHES = {"ewc", "l2", "replay", "reservoir", "shrink_perturb"}
TASK_ONLY = {"ewc", "l2", "replay", "reservoir", "stream", "joint", "task_id", "reset"}
TASK_ONLY |= {"sure_rehearsal"}
APART = ("forget_wins", "minatar")  # one comes with self_imitation, and one has its own games
RECIPES = [name for name in recipe.RECIPES if name not in APART]
INCLUDED = {name: set(recipe.included(name)) - {"map"} for name in RECIPES}  # the map gives way
CLASHES = {
    "pixels": {"rare_rewards", "task_id"},
    "memory": SINGLE_VIEWS | {"task_id", "reuse"},
    "map": {"no_ids", "objects", "pixels", "random_looks"},
    "joint": AT_SWITCHES | {"packnet"},
    "packnet": AT_SWITCHES,
    "reset": AT_SWITCHES | {"joint", "packnet"},
    "random_looks": TASK_ONLY,
    "sure_rehearsal": {"packnet", "reset"},
}


def is_refused(names):
    parts = {*names, *(part for name in names for part in INCLUDED[name])}
    clashes = any(name in parts and parts & others for name, others in CLASHES.items())
    return len(parts & ENCODERS) > 1 or clashes


def base_of(names):
    encoder = "cnn" if "small_cnn" in names else "gnn"
    return ROOT / f"ppo_{encoder}_{'domain' if 'random_looks' in names else 'task'}.py"


@cache
def groups():
    """A few large groups, so that each pair that combines lies in one of them."""
    left = {pair for pair in combinations(RECIPES, 2) if not is_refused(pair)}

    def gain(name):
        return sum((name, x) in left or (x, name) in left for x in group)

    found = []
    while left:
        group = list(min(left))
        while fit := [x for x in RECIPES if x not in group and not is_refused([*group, x])]:
            group.append(max(fit, key=gain))
        left = {pair for pair in left if not set(pair) <= set(group)}
        found.append("+".join(group))
    return found


def test_what_does_not_combine_is_refused_by_name():
    pairs = [pair for pair in combinations(RECIPES, 2) if is_refused(pair)]
    assert ("memory", "replay") in pairs
    for pair in pairs:
        parts = [*pair, *recipe.included(pair[0]), *recipe.included(pair[1])]
        with pytest.raises(SystemExit, match="|".join(parts)):
            recipe.apply("+".join(pair), base_of(pair))


@cache
def covering_groups():
    """So many of the groups that each recipe lies in one."""
    found = []
    left = set(RECIPES)
    candidates = groups()
    while left:
        found.append(max(candidates, key=lambda names: len(left & set(names.split("+")))))
        left -= set(found[-1].split("+"))
    return found


def variant_and_flags(folder, names, phases):
    path = folder / base_of(names).name
    path.write_text(recipe.apply(names, base_of(names)))
    flags = [*tiny(path), "--phase-steps", 32, "--total-timesteps", 32 * phases]
    flags += ["--eval-episodes", 1, "--view-size", 5]
    if "task" in path.name:
        flags += ["--env-ids", *(f"{env_id}@max_steps=8" for env_id in SMALL_TASKS[:phases])]
    if "stream" in names:
        flags += ["--looks", 1, "--task-steps", 32]
    return path, flags


def surprises(result):
    """So many recipes together are over the stream's memory budget."""
    return [line for line in warnings_of(result) if "warning: it keeps" not in line]


@pytest.mark.parametrize("names", [x for x in groups() if x not in covering_groups()])
def test_all_others_train_together(tmp_path, names):
    path, flags = variant_and_flags(tmp_path, names, phases=2)
    result = run(path, *flags)
    assert result.code == 0 and not surprises(result), result.err


@pytest.mark.parametrize("names", covering_groups())
def test_a_killed_variant_ends_as_an_unbroken_one(tmp_path, names):
    path, flags = variant_and_flags(tmp_path, names, phases=3)
    assert not surprises(train(path, tmp_path / "whole", *flags))  # the first ratio is 1

    assert run(path, *flags, "--run-dir", tmp_path / "cut", prepare=at("update", 3, kill)).code < 0
    train(path, tmp_path / "cut", *flags, "--resume")
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
