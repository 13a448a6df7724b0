"""Evaluate or film a saved agent. With no options, this repeats the run's last evaluation.

    python tools/evaluate.py runs/first
    python tools/evaluate.py runs/first --env-ids MiniGrid-Empty-6x6-v0 --greedy --out small.csv

It runs the code in the run folder: the copy of the script, and of your modules. Use it only on
folders that you trust. The folder stays as it is.
"""

import csv
import hashlib
import importlib.util
import json
import os
import re
import sys
from dataclasses import dataclass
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
    if len(copies) > 1:
        print(f"note: edited code resumed this run; modules are as it began, from {folder}")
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


def import_script(path: Path, folder: Path) -> Any:
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(folder.resolve()))  # for the run's own modules
    spec: Any = importlib.util.spec_from_file_location("evaluated_script", path)
    require(spec, f"{path} is not a Python file")
    sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def load(args: Args) -> tuple[Any, Any, int]:
    """The run's script, its agent, and the step of the checkpoint."""
    folder = args.run.expanduser()
    try:
        config = json.loads((folder / "config.json").read_bytes())
        checkpoint = torch.load(folder / args.checkpoint, "cpu", weights_only=True)
        path = args.script.expanduser() if args.script else script_of(folder, config, checkpoint)
    except Exception as error:
        sys.exit(f"error: {folder} is no whole run folder with {args.checkpoint}: {error}")

    script = import_script(path, folder)
    unchecked = {"check": False} if hasattr(script, "is_own") else {}  # script_of has checked
    agent = script.load_agent(folder, args.checkpoint, **unchecked)
    agent.args = script.Args(**script.read_config(folder)["args"])
    if config["device"] == "cuda" and torch.cuda.is_available():
        agent.to("cuda")
    return script, agent, checkpoint["step"]


def check_env_ids(script: Any, flags: Any, env_ids: list[str]) -> None:
    with script.make_env(flags, script.schedule(flags)[0]) as trained:
        actions = trained.action_space
    for env_id in env_ids:
        try:
            with script.make_env(flags, env_id) as env:
                require(env.action_space == actions, f"{env_id} lacks the run's actions, {actions}")
        except (gym.error.Error, ModuleNotFoundError, ValueError) as error:
            sys.exit(f"error: {env_id}: {error}")


def only_the_likeliest(_agent: Any, _views: Any, outputs: Any) -> tuple[torch.Tensor, ...]:
    logits, *others = outputs
    chosen = torch.nn.functional.one_hot(logits.argmax(1), logits.shape[1])
    return 1e9 * (chosen - 1.0), *others


def evaluate(script: Any, agent: Any, env_id: str, domain: str) -> tuple[int, float, float]:
    """The number of episodes, their mean return, and the share of successes."""
    flags = agent.args
    if hasattr(script, "make_eval_envs"):
        envs = script.make_eval_envs(flags, env_id, domain)
    else:
        envs = [script.make_eval_env(flags, env_id, domain) for _ in range(flags.eval_episodes)]
    outcomes = [Outcome(env) for env in envs]
    with torch.no_grad():
        script.play(agent, outcomes, flags.seed)
    mean = np.mean([outcome.total for outcome in outcomes], dtype=float)
    return len(outcomes), float(mean), float(np.mean([outcome.success for outcome in outcomes]))


def video_path(folder: Path, env_id: str, domain: str) -> Path:
    return folder.expanduser() / re.sub(r"[^\w.-]", "_", f"{env_id}_{domain}.gif")


def run(args: Args) -> None:
    require(args.episodes is None or 0 < args.episodes <= 10_000, "--episodes must be 1 to 10,000")
    script, agent, step = load(args)
    flags = agent.args
    flags.eval_episodes = args.episodes or flags.eval_episodes or 32
    if args.relabel:
        require(script.EXPERIMENT == "domain", "--relabel needs a run of a domain script")
        flags.relabel = args.relabel
        script.check_experiment(flags)
    if args.greedy:
        agent.register_forward_hook(only_the_likeliest)

    own = [*script.schedule(flags), *getattr(flags, "eval_env_ids", ())]
    env_ids = list(dict.fromkeys(args.env_ids or own))
    check_env_ids(script, flags, env_ids)
    conditions = list(product(env_ids, script.DOMAINS))
    videos = {x: video_path(args.video, *x) for x in conditions} if args.video else {}
    for path in [*videos.values(), *([args.out.expanduser()] if args.out else [])]:
        require(not path.exists(), f"{path} exists, and is never overwritten")
        path.parent.mkdir(parents=True, exist_ok=True)

    rows = []
    for env_id, domain in conditions:
        episodes, mean, success = evaluate(script, agent, env_id, domain)
        rows.append((step, env_id, domain, episodes, mean, success))
        print(f"{env_id:32}  {domain:8}  return {mean:.3f}  success {success:.3f}")
    if args.out:
        with open(args.out.expanduser(), "x", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])
    for condition, path in videos.items():
        with torch.no_grad():
            script.record_video(agent, script.make_eval_env(flags, *condition), flags.seed, path)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as in training, since rounding depends on it
    try:
        run(args)
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
