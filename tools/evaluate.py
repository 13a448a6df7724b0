"""Evaluate or film a saved agent. With no options, this repeats the run's last evaluation.

    python tools/evaluate.py runs/first
    python tools/evaluate.py runs/first --env-ids MiniGrid-Empty-6x6-v0 --greedy --out small.csv

It runs the copy of the script in the run folder, and your modules where they lie. Use it only on
folders that you trust. The folder stays as it is. It first makes sure that this code repeats the
evaluation in the run's log.
"""

import csv
import hashlib
import importlib.util
import json
import os
import re
import sys
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

COLUMNS = ["step", "env_id", "domain", "episodes", "return", "success"]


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
    greedy: bool = False
    """always take the likeliest action; by default actions are sampled"""
    video: Path | None = None
    """a folder that gets a GIF of each environment and look"""
    out: Path | None = None
    """a new CSV file, which gets the columns of evals.csv"""
    script: Path | None = None
    """use this script's code instead; you vouch that its network is the run's"""
    check: bool = True
    """stop if your files have changed, or if the logged evaluation cannot be repeated"""


class Outcome(gym.Wrapper):
    """Keeps an episode's own return and its success, whichever release's script plays it."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        view, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            self.total = info["episode"]["r"]
            self.success = info.get("is_success", terminated and float(reward) > 0)
        return view, reward, terminated, truncated, info


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


def script_of(folder: Path, config: dict[str, Any], checkpoint: dict[str, Any]) -> Path:
    """The copy that wrote the checkpoint. A run that was resumed with an edit holds several."""
    copies = [folder / config["script"], *sorted(folder.glob("edit_*.py"))]
    code = checkpoint.get("code", config.get("edits") or [config["script_sha256"]])
    texts = {path: path.read_text("utf-8-sig").encode() for path in copies}
    found = [path for path, text in texts.items() if hashlib.sha256(text).hexdigest() in code]
    scripts = [path for path in found if b"def load_agent" in texts[path]]
    if not scripts and "code" not in checkpoint:
        return copies[0]
    require(
        len(scripts) == 1,
        f"no single script in {folder} is known to have written this checkpoint: it was changed "
        "since, or imported by another program. Name the right one with --script",
    )
    return scripts[0]


def hash_of(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def go_to_the_files(folder: Path, config: dict[str, Any]) -> Path:
    """Work where the run did, or here if its files have moved. Gives the script's own folder."""
    here = Path.cwd()
    sys.path.insert(0, str(here))
    files = {Path(path): digest for path, digest in config.get("files", {}).items()}
    if files and all(path.is_dir() or hash_of(path) == old for path, old in files.items()):
        sys.path[:0] = config["import_path"]
        os.chdir(config["working_dir"] if Path(config["working_dir"]).is_dir() else here)
        return Path(config["import_path"][0])

    copies = {} if files else config.get("modules", {})  # earlier releases copied modules
    if any(hash_of(here / name) != digest for name, digest in copies.items()):
        sys.path.insert(0, str(folder))
    sys.path += config.get("import_path", [])
    return here


def import_script(path: Path, home: Path) -> Any:
    """`__file__` is in `home`, for a script that opens data beside itself."""
    sys.dont_write_bytecode = True
    spec: Any = importlib.util.spec_from_file_location("evaluated_script", path)
    require(spec, f"{path} is not a Python file")
    sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
    if b"co_filename" in path.read_bytes():  # or it would take its own text from there
        script.__file__ = str(home / path.name)
    try:
        spec.loader.exec_module(script)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {path.name}: {error}. Start in the folder that holds it")
    return script


def load(args: Args) -> tuple[Any, Any, int, dict[str, Any]]:
    """The run's script, its agent, the step of the checkpoint, and config.json."""
    folder = args.run
    try:
        config = json.loads((folder / "config.json").read_bytes())
        checkpoint = torch.load(folder / args.checkpoint, "cpu", weights_only=True)
        path = args.script or script_of(folder, config, checkpoint)
    except Exception as error:
        sys.exit(f"error: {folder} is no whole run folder with {args.checkpoint}: {error}")

    home = go_to_the_files(folder, config)
    script = import_script(path, args.script.parent if args.script else home)
    unchecked = {"check": False} if hasattr(script, "is_own") else {}  # this tool checks
    agent = script.load_agent(folder, args.checkpoint, **unchecked)
    agent.args = script.Args(**script.read_config(folder)["args"])
    if config["device"] == "cuda" and torch.cuda.is_available():
        agent.to("cuda")
    return script, agent, checkpoint["step"], config


def check_files(script: Any, flags: Any, config: dict[str, Any]) -> None:
    """A file that has been read must be as it was when the run last trained, wherever it lies."""
    trained = config.get("files", {})
    names = {Path(path).name for path in trained}
    for path, digest in script.own_files(flags).items() if trained else ():
        require(
            Path(path).name not in names or digest in trained.values(),
            f"{path} has changed since the run trained. Put it back, or pass --no-check",
        )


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
        returns = [x.total for x in play(script, agent, row["env_id"], row["domain"], count)]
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
    with script.make_env(flags, script.schedule(flags)[0]) as trained:
        actions = trained.action_space
    for env_id in env_ids:
        try:
            with script.make_env(flags, env_id) as env:
                require(env.action_space == actions, f"{env_id} lacks the run's actions, {actions}")
                view, _ = env.reset(seed=0)
        except (gym.error.Error, ModuleNotFoundError, ValueError) as error:
            sys.exit(f"error: {env_id}: {error}")
        try:
            agent(view[None])
        except (RuntimeError, IndexError) as error:
            cause = f"{error}".splitlines()[0]
            sys.exit(f"error: this agent cannot take {env_id}, which may add to the ids: {cause}")


def only_the_likeliest(_agent: Any, _views: Any, outputs: Any) -> tuple[torch.Tensor, ...]:
    logits, *others = outputs
    chosen = torch.nn.functional.one_hot(logits.argmax(1), logits.shape[1])
    return 1e9 * (chosen - 1.0), *others


def play(script: Any, agent: Any, env_id: str, domain: str, count: int) -> list[Outcome]:
    flags = replace(agent.args, eval_episodes=count)
    if hasattr(script, "make_eval_envs"):
        envs = script.make_eval_envs(flags, env_id, domain)
    else:
        envs = [script.make_eval_env(flags, env_id, domain) for _ in range(count)]
    outcomes = [Outcome(env) for env in envs]
    script.play(agent, outcomes, flags.seed)
    return outcomes


def video_path(folder: Path, env_id: str, domain: str) -> Path:
    return folder / re.sub(r"[^\w.-]", "_", f"{env_id}_{domain}.gif")


def run(args: Args) -> None:
    require(args.episodes is None or 0 < args.episodes <= 10_000, "--episodes must be 1 to 10,000")
    script, agent, step, config = load(args)
    flags = agent.args
    if args.check:
        check_files(script, flags, config)
        check_against_the_log(script, agent, args.run, step)
        check_files(script, flags, config)  # those that only playing reads
    count = args.episodes or flags.eval_episodes or 32
    if args.relabel:
        require(script.EXPERIMENT == "domain", "--relabel needs a run of a domain script")
        flags.relabel = args.relabel
        script.check_experiment(flags)
    if args.greedy:
        agent.register_forward_hook(only_the_likeliest)

    own = [*script.schedule(flags), *getattr(flags, "eval_env_ids", ())]
    env_ids = list(dict.fromkeys(args.env_ids or own))
    check_env_ids(script, agent, env_ids)
    conditions = list(product(env_ids, script.DOMAINS))
    videos = {x: video_path(args.video, *x) for x in conditions} if args.video else {}
    for path in [*videos.values(), *([args.out] if args.out else [])]:
        require(not path.exists(), f"{path} exists, and is never overwritten")
        path.parent.mkdir(parents=True, exist_ok=True)

    rows = []
    for env_id, domain in conditions:
        outcomes = play(script, agent, env_id, domain, count)
        mean = float(np.mean([outcome.total for outcome in outcomes], dtype=float))
        success = float(np.mean([outcome.success for outcome in outcomes]))
        rows.append((step, env_id, domain, count, mean, success))
        print(f"{env_id:32}  {domain:8}  return {mean:.3f}  success {success:.3f}")
    if args.out:
        with open(args.out, "x", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])
    for condition, path in videos.items():
        script.record_video(agent, script.make_eval_env(flags, *condition), flags.seed, path)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as in training, since rounding depends on it
    for name in ("run", "video", "out", "script"):  # the working folder may change
        if path := getattr(args, name):
            setattr(args, name, path.expanduser().absolute())
    try:
        with torch.no_grad():
            run(args)
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
