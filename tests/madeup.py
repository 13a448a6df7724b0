"""Small made-up run folders, and a way to analyse them."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd

import analyze

EPISODES = ["step", "phase", "env_id", "switched", "return", "length"]
EVALS = ["step", "env_id", "domain", "episodes", "return", "success"]
DOMAINS = ["original", "switched", "unseen"]


def write(root, name, seed, experiment, scores, episodes, flags, script):
    """`scores` maps (env_id, domain) to its evaluations; `episodes` holds (step, switched, return). Phases last 30."""
    phases = len(next(iter(scores.values()))) - 1
    args = dict(exp_name=name, seed=seed, phase_steps=30, total_timesteps=30 * phases, eval_episodes=4) | flags
    folder = Path(root, f"{len(list(Path(root).glob('*'))):03}")
    folder.mkdir(parents=True)
    config = dict(format=1, encoder="gnn", experiment=experiment, script_sha256=script * 64, args=args)
    (folder / "config.json").write_text(json.dumps(config))
    if episodes is None:
        rng = np.random.default_rng([seed, len(folder.name), *name.encode()])
        episodes = [
            (s, int(rng.integers(2)) * (experiment == "domain"), rng.random()) for s in range(2, 30 * phases, 3)
        ]
    rows = [(step, (step - 1) // 30, "Env", switched, value, 1) for step, switched, value in episodes]
    pd.DataFrame(rows, columns=EPISODES).to_csv(folder / "episodes.csv", index=False)
    rows = [(30 * k, *key, 4, values[k], 0) for k in range(phases + 1) for key, values in scores.items()]
    pd.DataFrame(rows if args["eval_episodes"] else [], columns=EVALS).to_csv(folder / "evals.csv", index=False)
    (folder / "finished").touch()
    return folder


def domain_run(root, name="cnn", seed=1, scores=None, episodes=None, script="a", env_id="Env", **flags):
    """`scores` is three lists of evaluations, one for each domain."""
    scores = np.random.default_rng([seed, *name.encode()]).random((3, 7)) if scores is None else scores
    scores = {(env_id, domain): values for domain, values in zip(DOMAINS, scores, strict=True)}
    return write(root, name, seed, "domain", scores, episodes, flags | {"env_id": env_id}, script)


def task_run(root, name="cnn_task", seed=1, scores=None, episodes=None, script="a", **flags):
    """`scores` maps each task, in the schedule's order, to its evaluations."""
    scores = scores or dict(zip("AB", np.random.default_rng([seed, *name.encode()]).random((2, 7)), strict=True))
    flags = {"env_ids": list(scores)} | flags
    return write(root, name, seed, "task", {(k, "original"): x for k, x in scores.items()}, episodes, flags, script)


def report(root, *flags, figures=False):
    """Run the command on `root`, and read what it wrote. Saving figures is slow, so only some tests do."""
    out = root.with_name(f"{root.name}-report")
    saving = mock.patch.object(analyze.Figure, "savefig", analyze.Figure.savefig if figures else mock.Mock())
    with mock.patch("sys.argv", ["analyze.py", str(root), "--out", str(out), *flags]), saving:
        analyze.main()
    tables = {name: pd.read_csv(out / f"{name}.csv") for name in ("scores", "comparisons", "paper_tests")}
    return SimpleNamespace(out=out, text=(out / "report.md").read_text(encoding="utf-8"), **tables)
