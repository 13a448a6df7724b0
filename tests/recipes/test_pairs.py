"""Any two recipes train together, or tools/recipe.py refuses them by name."""

from itertools import combinations

import pytest

import recipe
from harness import ROOT, run, tiny, warnings_of

GRAPH_ENCODERS = {"attention", "edge_index", "objects", "cells"}
SETTINGS = {"count_bonus", "objects", "small_cnn", "text"}  # each makes onehot the default input


def is_refused(pair):
    encoders = pair & {*GRAPH_ENCODERS, "small_cnn"}
    forgets_its_memory = "memory" in pair and pair & {"ewc", "replay", "reservoir"}
    return len(encoders) == 2 or forgets_its_memory or "pixels" in pair and pair & SETTINGS


@pytest.mark.parametrize("names", ["+".join(x) for x in combinations(recipe.RECIPES, 2)])
def test_a_pair(tmp_path, names):
    pair = set(names.split("+"))
    base = ROOT / ("ppo_cnn_task.py" if "small_cnn" in pair else "ppo_gnn_task.py")
    if is_refused(pair):
        with pytest.raises(SystemExit, match="|".join(pair)):
            recipe.apply(names, base)
        return

    path = tmp_path / base.name
    path.write_text(recipe.apply(names, base))
    sizes = "--phase-steps 32 --total-timesteps 64 --eval-episodes 0".split()
    result = run(path, *tiny(path), *sizes)
    assert result.code == 0 and not warnings_of(result), result.err
