"""How the hierarchical agent's time and memory grow with its map.

    python dev/growth.py > docs/results/growth.txt

The agent explores the whole of an empty room. Then the graph of that map is built, as it is for
each choice. The memory is the most that one build allocates, with the map itself.
"""

import sys
import timeit
import tracemalloc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tyro

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
import ppo_hierarchical as ppo


@dataclass
class Args:
    sizes: tuple[int, ...] = (16, 32, 64, 128)
    """the sides of the rooms"""


def explored(size: int) -> Any:
    env = ppo.make_eval_env(ppo.Args(), f"MiniGrid-Empty-8x8-v0@size={size}", "original")
    graph, _ = env.reset(seed=0)
    while (frontiers := np.flatnonzero(graph[:, ppo.ROLE] == ppo.FRONTIER)).size:
        graph, *_ = env.step(int(frontiers[0] * env.actions + ppo.FORWARD))
    return env


def costs(size: int) -> dict[str, float]:
    env = explored(size)
    seconds = min(timeit.repeat(env.graph, number=10)) / 10

    ppo.pose_graph.cache_clear()
    tracemalloc.start()
    env.graph()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    cells = np.count_nonzero(env.known.looks)
    memory = peak + 4 * env.known.looks.nbytes
    return {"side": size, "cells seen": cells, "ms": 1000 * seconds, "MB": memory / 1e6}


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    table = pd.DataFrame(map(costs, args.sizes))
    print(table.round(2).to_markdown(index=False))


if __name__ == "__main__":
    main()
