"""Evaluate or film a saved agent. With no options, this repeats the run's last evaluation.

    python tools/evaluate.py runs/first
    python tools/evaluate.py runs/first --env-ids MiniGrid-Empty-6x6-v0 --greedy --out small.csv
    python tools/evaluate.py runs/first --each episodes.csv --video gifs --worst 3

It runs the copy of the script in the run folder, and your modules where they lie. Use it only on
folders that you trust. The folder stays as it is. It first makes sure that this code repeats the
evaluation in the run's log.
"""

import csv
import os
import re
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from playback import film
from playback.episodes import Outcome, play
from playback.loading import load, require

COLUMNS = ["step", "env_id", "domain", "episodes", "return", "success"]
EPISODE_COLUMNS = "step env_id domain episode seed return length success ending mission".split()
ENDINGS = ("won", "lost", "out of time")


@dataclass
class Args:
    run: tyro.conf.Positional[Path]
    """a run folder"""
    checkpoint: str = "checkpoint.pt"
    """a file in it, such as checkpoints/14000.pt"""
    env_ids: tuple[str, ...] = ()
    """environments to play (default: those that the run evaluated)"""
    relabel: tuple[str, ...] = ()
    """real:shown pairs for the switched look of a domain run (default: the run's)"""
    episodes: int | None = None
    """for each environment and look (default: the run's, or 32)"""
    seeds: tuple[int, ...] = ()
    """play one episode on the layout of each of these seeds, in place of --episodes"""
    greedy: bool = False
    """always take the likeliest action; by default actions are sampled"""
    video: Path | None = None
    """a folder that gets GIFs for each environment and look: by default, of the first episode"""
    worst: int = 0
    """film so many of the episodes with the lowest return"""
    film: tuple[int, ...] = ()
    """film the episodes with these numbers, from 0"""
    graph: bool = False
    """in films of the recipes objects and relations, draw the nodes and the strongest edges"""
    each: Path | None = None
    """a new CSV file, which gets a row for each episode"""
    out: Path | None = None
    """a new CSV file, which gets the columns of evals.csv"""
    script: Path | None = None
    """use this script's code instead"""
    check: bool = True
    """stop if a task or the network has changed, or the logged evaluation cannot be repeated"""


def check_against_the_log(script: Any, agent: Any, folder: Path, step: int) -> None:
    """A checkpoint lacks plain attributes and globals, so the loaded policy may be another."""
    rows: list[dict[str, str]] = []
    for path in [folder / "evals.csv", folder / "heldout.csv"]:
        if path.exists():
            rows += csv.DictReader(path.read_text("utf-8-sig").splitlines())
    rows = [row for row in rows if row.get("step") == str(step)]
    if not rows:
        print(f"note: the run logged no evaluation at step {step} to hold this against")

    for row in rows:
        count = int(row["episodes"])
        condition = (row["env_id"], row["domain"])
        returns = [outcome.total for outcome in play(script, agent, condition, [None] * count)]
        mean = np.mean(returns, dtype=float)
        logged = float(row["return"])
        problem = f"cannot repeat evals.csv: {row['env_id']}, {row['domain']} scores {mean:.3f} "
        problem += f"where the log has {logged:.3f}"
        chance = 3 * np.std(returns) * (2 / count) ** 0.5 + max(abs(mean), abs(logged)) / count
        require(
            abs(mean - logged) < max(chance, 1e-6),
            f"{problem}. The policy or the environment depends on something that no checkpoint "
            "holds, such as an attribute or a global. --no-check plays it all the same",
        )
        if abs(mean - logged) > 1e-6:
            print(f"warning: {problem}. Rounding on other hardware can do that", file=sys.stderr)


def check_env_ids(script: Any, agent: Any, env_ids: list[str]) -> None:
    flags = agent.args
    with script.make_eval_env(flags, script.schedule(flags)[0], "original") as trained:
        actions = trained.action_space
    for env_id in env_ids:
        try:
            with script.make_eval_env(flags, env_id, "original") as env:
                require(env.action_space == actions, f"{env_id} lacks the run's actions, {actions}")
                view, _ = env.reset(seed=0)
        except Exception as error:  # a bad argument can make an environment raise anything
            cause = str(error).partition(" was raised from")[0] or "it cannot be made like this"
            sys.exit(f"error: {env_id}: {cause.splitlines()[0]}")
        try:
            agent(view[None])
        except (RuntimeError, IndexError) as error:
            cause = f"{error}".splitlines()[0]
            sys.exit(f"error: this agent cannot take {env_id}, which may add to the ids: {cause}")


def only_the_likeliest(_agent: Any, _views: Any, outputs: Any) -> tuple[torch.Tensor, ...]:
    logits, *others = outputs
    chosen = torch.nn.functional.one_hot(logits.argmax(1), logits.shape[1])
    return 1e9 * (chosen - 1.0), *others


def check_options(args: Args) -> None:
    require(args.episodes is None or 0 < args.episodes <= 10_000, "--episodes must be 1 to 10,000")
    require(not (args.seeds and args.episodes), "give --seeds or --episodes, not both")
    require(min([args.worst, *args.seeds]) >= 0, "--worst and --seeds must be 0 or more")
    is_chosen = args.worst or args.film or args.graph
    require(args.video or not is_chosen, "--worst, --film and --graph need --video FOLDER")
    require(not args.out or args.out != args.each, "--out and --each need a file each")


def films_of(args: Args, condition: tuple[str, str], outcomes: list[Outcome]) -> dict[int, Path]:
    """The episodes to film, each with its file."""
    if not args.video:
        return {}
    stem = re.sub(r"[^\w.-]", "_", "_".join(condition))
    ranked = sorted(range(len(outcomes)), key=lambda i: outcomes[i].total)
    chosen = {i: args.video / f"{stem}_{i}.gif" for i in [*ranked[: args.worst], *args.film]}
    return chosen or {0: args.video / f"{stem}.gif"}


def write_csv(path: Path | None, rows: list[Any]) -> None:
    if path:
        with open(path, "x", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)


def report(args: Args, step: int, played: dict[tuple[str, str], list[Outcome]]) -> None:
    means = []
    episodes = []
    for (env_id, domain), outcomes in played.items():
        mean = float(np.mean([outcome.total for outcome in outcomes]))
        success = float(np.mean([outcome.success for outcome in outcomes]))
        shares = [f"{x} {np.mean([own.ending == x for own in outcomes]):.0%}" for x in ENDINGS]
        print(f"{env_id:32}  {domain:8}  return {mean:.3f}  {', '.join(shares)}")
        means.append((step, env_id, domain, len(outcomes), mean, success))
        for i, x in enumerate(outcomes):
            mission = re.sub(r"^(?=[=+\-@\t\r])", "'", x.mission)  # no formula for a spreadsheet
            result = (x.total, x.length, int(x.success), x.ending, mission)
            episodes.append((step, env_id, domain, i, x.layout, *result))
    write_csv(args.out, [COLUMNS, *means])
    write_csv(args.each, [EPISODE_COLUMNS, *episodes])


def run(args: Args) -> None:
    check_options(args)
    script, agent, step = load(args.run, args.checkpoint, args.script, args.check)
    flags = agent.args
    layouts: Any = args.seeds or [None] * (args.episodes or flags.eval_episodes or 32)
    require(set(args.film) <= set(range(len(layouts))), f"--film needs 0 to {len(layouts) - 1}")
    require(not args.graph or film.has_graph(script, agent), "--graph needs objects or relations")
    if args.check:
        check_against_the_log(script, agent, args.run, step)
    if args.relabel:
        require(script.EXPERIMENT == "domain", "--relabel needs a run of a domain script")
        flags.relabel = args.relabel
        script.check_experiment(flags)
    if args.greedy:
        agent.register_forward_hook(only_the_likeliest)

    own = [*script.schedule(flags), *getattr(flags, "eval_env_ids", ())]
    env_ids = list(dict.fromkeys(args.env_ids or own))
    check_env_ids(script, agent, env_ids)
    played = {x: play(script, agent, x, layouts) for x in product(env_ids, script.DOMAINS)}
    films = {x: films_of(args, x, outcomes) for x, outcomes in played.items()}
    paths = [args.out, args.each, *(path for own in films.values() for path in own.values())]
    for path in filter(None, paths):
        require(not path.exists(), f"{path} exists, and is never overwritten")
        path.parent.mkdir(parents=True, exist_ok=True)

    report(args, step, played)
    for condition, chosen in films.items():  # the same seeds give the same episodes again
        outcomes = play(script, agent, condition, layouts, chosen) if chosen else []
        for i, path in chosen.items():
            moments = outcomes[i].moments
            graphs = [film.graph_of(script, agent, x.view) for x in moments if args.graph]
            result = f"{outcomes[i].ending}, return {outcomes[i].total:.2f}"
            film.save(film.frames(moments, result, graphs), path)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as in training, since rounding depends on it
    for name in ("run", "video", "out", "each", "script"):  # the working folder may change
        if path := getattr(args, name):
            setattr(args, name, path.expanduser().absolute())
    try:
        with torch.no_grad():
            run(args)
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
