"""Any two recipes train together, or tools/recipe.py refuses them by name."""

from itertools import combinations

import pytest

import recipe
from harness import ROOT, run, tiny, warnings_of

ENCODERS = {"attention", "edge_index", "objects", "cells", "projections", "small_cnn", "relations"}
SINGLE_VIEWS = {"ewc", "replay", "reservoir", "self_imitation"}
AT_SWITCHES = {"ewc", "l2", "replay", "reservoir", "shrink_perturb"}
TASK_ONLY = {"ewc", "l2", "replay", "reservoir", "stream", "joint", "task_id", "reset"}
CLASHES = {
    "pixels": {"rare_rewards", "task_id"},
    "memory": SINGLE_VIEWS | {"task_id", "reuse"},
    "joint": AT_SWITCHES | {"packnet"},
    "packnet": AT_SWITCHES,
    "reset": AT_SWITCHES | {"joint", "packnet"},
    "random_looks": TASK_ONLY,
}


def is_refused(names):
    parts = {*names, *(part for name in names for part in recipe.included(name))}
    clashes = any(name in parts and parts & others for name, others in CLASHES.items())
    return len(parts & ENCODERS) > 1 or clashes


def base_of(names):
    encoder = "cnn" if "small_cnn" in names else "gnn"
    return ROOT / f"ppo_{encoder}_{'domain' if 'random_looks' in names else 'task'}.py"


def groups():
    """A few large groups, so that each pair that combines lies in one of them."""
    found = []
    for pair in combinations(recipe.RECIPES, 2):
        if not is_refused(pair) and not any(set(pair) <= set(group) for group in found):
            group = list(pair)
            for name in recipe.RECIPES:
                if name not in group and not is_refused([*group, name]):
                    group.append(name)
            found.append(group)
    return ["+".join(group) for group in found]


def test_what_does_not_combine_is_refused_by_name():
    pairs = [pair for pair in combinations(recipe.RECIPES, 2) if is_refused(pair)]
    assert ("memory", "replay") in pairs
    for pair in pairs:
        parts = [*pair, *recipe.included(pair[0]), *recipe.included(pair[1])]
        with pytest.raises(SystemExit, match="|".join(parts)):
            recipe.apply("+".join(pair), base_of(pair))


@pytest.mark.parametrize("names", groups())
def test_all_others_train_together(tmp_path, names):
    path = tmp_path / base_of(names).name
    path.write_text(recipe.apply(names, base_of(names)))
    short = "--looks 1 --task-steps 32 --total-timesteps 96".split() * ("stream" in names)
    result = run(path, *tiny(path), *"--phase-steps 32 --total-timesteps 64".split(), *short)
    assert result.code == 0 and not warnings_of(result), result.err
