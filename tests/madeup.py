"""Small made-up run folders, and a way to analyse them."""

import contextlib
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
PHASE = 30


def write_evaluations(path, scores, phase_steps=PHASE):
    """`scores` maps (env_id, domain) to its evaluations. One that is None has no row."""
    rows = [
        (phase_steps * k, *key, 4, value, 0)
        for key, values in scores.items()
        for k, value in enumerate(values)
        if value is not None
    ]
    table = pd.DataFrame(rows, columns=EVALS).sort_values("step", kind="stable")
    table.to_csv(path, index=False)


def write_episodes(path, episodes, phase_steps):
    """Each is (step, switched, return), and lasts from the one before unless it has a length."""
    rows = []
    before = 0
    for step, switched, value, *length in episodes:
        length = length[0] if length else max(1, step - before)
        rows.append((step, (step - 1) // phase_steps, "Env", switched, value, length))
        before = step
    pd.DataFrame(rows, columns=EPISODES).to_csv(path, index=False)


def write(root, name, seed, experiment, scores, episodes, flags, script):
    phase_steps = flags.get("phase_steps", PHASE)
    total = phase_steps * (len(next(iter(scores.values()))) - 1)
    args = dict(exp_name=name, seed=seed, phase_steps=phase_steps, total_timesteps=total)
    args |= {"eval_episodes": 4} | flags
    folder = Path(root, f"{len(list(Path(root).glob('*'))):03}")
    folder.mkdir(parents=True)
    config = dict(format=1, encoder="gnn", experiment=experiment, script_sha256=script * 64)

    if episodes is None:
        rng = np.random.default_rng([seed, *name.encode()])
        domains = 2 if experiment == "domain" else 1
        episodes = [(x, rng.integers(domains), rng.random(), 10) for x in range(2, total, 3)]
    config |= {"args": args, "episodes": len(episodes)}
    (folder / "config.json").write_text(json.dumps(config))
    write_episodes(folder / "episodes.csv", episodes, phase_steps)
    write_evaluations(folder / "evals.csv", scores if args["eval_episodes"] else {}, phase_steps)
    (folder / "finished").touch()
    return folder


def random_scores(name, seed, conditions):
    return np.random.default_rng([seed, *name.encode()]).random((conditions, 7))


def domain_run(
    root, name="cnn", seed=1, scores=None, episodes=None, script="a", env_id="Env", **flags
):
    """`scores` is three lists of evaluations, one for each domain."""
    scores = random_scores(name, seed, 3) if scores is None else scores
    scores = {(env_id, domain): values for domain, values in zip(DOMAINS, scores, strict=True)}
    return write(root, name, seed, "domain", scores, episodes, flags | {"env_id": env_id}, script)


def task_run(root, name="cnn_task", seed=1, scores=None, episodes=None, script="a", **flags):
    """`scores` maps each task, in the schedule's order, to its evaluations."""
    scores = scores or dict(zip("AB", random_scores(name, seed, 2), strict=True))
    flags = {"env_ids": list(scores)} | flags
    scores = {(task, "original"): values for task, values in scores.items()}
    return write(root, name, seed, "task", scores, episodes, flags, script)


def add_heldout(folder, **returns):
    scores = {(env_id, "original"): values for env_id, values in returns.items()}
    write_evaluations(folder / "heldout.csv", scores)


def add_metrics(folder, metrics):
    rows = [(PHASE * k, name, x) for name, xs in metrics.items() for k, x in enumerate(xs)]
    table = pd.DataFrame(rows, columns=["step", "name", "value"])
    table.to_csv(folder / "metrics.csv", index=False, na_rep="nan")


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def report(root, *flags, figures=False, paper=True):
    """Run the command on `root`, and read what it wrote. Figures are slow, so few tests draw."""
    out = root.with_name(f"{root.name}-report")
    command = ["analyze.py", str(root), *map(str, flags), "--out", str(out)]
    command += ["--paper"] if paper else []
    no_figures = mock.patch.object(analyze, "draw", return_value={})
    with mock.patch("sys.argv", command), contextlib.nullcontext() if figures else no_figures:
        analyze.main()

    names = "scores", "comparisons", "paper_tests"
    paths = {name: out / f"{name}.csv" for name in names}
    tables = {name: pd.read_csv(x) if x.exists() else pd.DataFrame() for name, x in paths.items()}
    return SimpleNamespace(out=out, text=(out / "report.md").read_text(encoding="utf-8"), **tables)


def from_returns(scores):
    return scores[~scores["metric"].str.startswith("success_")]


def drawn(root, *flags, paper=True):
    """The report's figures by name, built but not saved."""
    figures = {}

    def keep(arms, args):
        with analyze.plt.rc_context(analyze.PRINT_STYLE):
            for own in analyze.grouped(arms, lambda arm: arm.experiment).values():
                figures.update(analyze.figures(own, args))
        analyze.plt.close("all")
        return {}

    with mock.patch.object(analyze, "draw", keep):
        report(root, *flags, figures=True, paper=paper)
    return figures


def load_arms(*paths):
    return analyze.open_arms(analyze.Args(list(paths)), lambda _: None)[0]


def load_runs(*paths):
    """The runs that count, and why the others are left out."""
    runs, left_out = analyze.read_runs(paths)
    for arm in analyze.make_arms(runs):
        left_out |= analyze.repeats_in(arm)
    return [run for run in runs if run.path not in left_out], left_out
