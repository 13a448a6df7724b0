"""Train a grid of runs, then analyse it. Started again, it skips finished runs and resumes the others.

python tools/reproduce.py paper                                     a suite, with both encoders
python tools/reproduce.py --script mine.py --seeds 1-10 -- --heads 4    your own script, with its flags
python tools/reproduce.py paper --slurm --partition gpu --gpus 1    as a Slurm job array
"""

import argparse
import contextlib
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tqdm import tqdm

import recipe
from launch import Job, run_locally, run_on_slurm
from suites import SUITES

ROOT = Path(__file__).resolve().parent.parent
Plan = tuple[list[Job], dict[Path, bytes]]  # the jobs, and the content of each script snapshot that they run


def seed_list(text: str) -> list[int]:
    spans = [re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip()) for part in text.split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    if not all(ranges):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of seeds such as 1-5 or 1,3,8-10")
    return sorted({seed for seeds in ranges for seed in seeds})


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("suite", nargs="?", choices=SUITES)
    what.add_argument("--script", type=Path, help="sweep this script over the seeds; its flags go after --")
    parser.add_argument("--seeds", type=seed_list, help="such as 1-10 or 1,3,8 (default: 1-5, and 1-2 for smoke)")
    parser.add_argument("--out", type=Path, help="folder for the runs and the report (default: runs/SUITE)")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser.add_argument("--workers", type=int, default=cores, help="local runs at a time (default: one for each core)")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and change nothing")
    parser.add_argument("--slurm", action="store_true", help="submit a Slurm job array, and wait for it")
    parser.add_argument("--partition", help="Slurm partition (default: the cluster's)")
    parser.add_argument("--time", type=int, default=120, help="minutes for a Slurm job; past them it is requeued")
    parser.add_argument("--gpus", type=int, default=0, help="GPUs for each Slurm job")
    parser.add_argument("--memory", type=int, default=4, help="GB for each Slurm job")
    argv = sys.argv[1:]
    cut = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:cut])
    args.flags = argv[cut + 1 :]
    args.seeds = args.seeds or seed_list("1-2" if args.suite == "smoke" else "1-5")
    args.out = args.out or Path("runs", args.suite or args.script.stem)
    if min(args.workers, args.time, args.memory) < 1 or args.gpus < 0:
        parser.error("--workers, --time and --memory must be 1 or more, and --gpus 0 or more")
    if taken := {flag.split("=")[0].replace("_", "-") for flag in args.flags} & {"--seed", "--run-dir"}:
        parser.error(f"{min(taken)} is set for each run; use --seeds and --out")
    if args.slurm and not args.dry_run and not (importlib.util.find_spec("submitit") and shutil.which("sbatch")):
        parser.error("--slurm needs Slurm's sbatch on the PATH, and a package: pip install submitit")
    return args


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def plan_suite(args: argparse.Namespace) -> Plan:
    jobs, snapshots = [], {}
    for entry in SUITES[args.suite]:
        for encoder in ("cnn", "gnn"):
            source = ROOT / f"ppo_{encoder}_{entry.experiment}.py"
            script = args.out / "scripts" / (f"{source.stem}_{entry.recipe}.py" if entry.recipe else source.name)
            snapshots[script] = recipe.apply(entry.recipe, source).encode() if entry.recipe else source.read_bytes()
            name = f"{script.stem}__{entry.label}" + (f"-{fingerprint(args.flags)}" if args.flags else "")
            for seed in args.seeds:
                flags = [*entry.flags.split(), *args.flags, "--seed", str(seed)]
                jobs.append(Job(script, flags, args.out / f"{name}__{seed}"))
    return sorted(jobs, key=lambda job: int(job.flags[-1])), snapshots  # seed by seed: a part is a whole small study


def plan_sweep(args: argparse.Namespace) -> Plan:
    """Other code or other flags get other folders, so earlier runs are neither overwritten nor taken for these."""
    source = args.script.read_bytes()
    script = args.out / "scripts" / fingerprint(source) / args.script.name
    name = f"{script.stem}__{fingerprint(source, args.flags)}"
    jobs = [Job(script, [*args.flags, "--seed", str(seed)], args.out / f"{name}__{seed}") for seed in args.seeds]
    return jobs, {script: source}


def write_snapshots(snapshots: dict[Path, bytes]) -> None:
    """An earlier snapshot stays, so that one study is made by one version of the code."""
    for path, source in snapshots.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".partial").write_bytes(source)
            path.with_suffix(".partial").replace(path)
        elif path.read_bytes() != source:
            print(f"note: going on with {path}, which is older than your script; a new --out takes the new code")


def train(args: argparse.Namespace, jobs: list[Job]) -> None:
    todo = [job for job in jobs if not job.finished]
    print(f"{len(jobs)} runs in {args.out}, {len(jobs) - len(todo)} of them finished", flush=True)
    if not todo:
        return
    todo[0].log.parent.mkdir(exist_ok=True)
    if args.slurm:
        ended = run_on_slurm(todo, args.partition, args.time, args.gpus, args.memory)
    else:
        ended = run_locally(todo, args.workers)
    with contextlib.closing(ended):
        for _ in tqdm(ended, total=len(jobs), initial=len(jobs) - len(todo), unit="run", smoothing=0):
            pass


def main() -> None:
    args = parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as for Ctrl-C: stop the runs first
    try:
        jobs, snapshots = plan_sweep(args) if args.script else plan_suite(args)
        analysis = [sys.executable, str(ROOT / "analyze.py"), str(args.out), "--out", str(args.out / "report")]
        if args.dry_run:
            print(*(shlex.join(job.command) for job in jobs), shlex.join(analysis), sep="\n")
            return
        write_snapshots(snapshots)
        train(args, jobs)
        status = subprocess.run(analysis).returncode if any(job.finished for job in jobs) else 1
    except KeyboardInterrupt:
        sys.exit("stopped; the same command goes on from the last checkpoints")
    except (OSError, RuntimeError) as error:  # submitit raises the latter when sbatch refuses a job
        sys.exit(f"error: {error}")
    failed = [f"failed: {job.run_dir} (log: {job.log})" for job in jobs if not job.finished]
    if failed and args.slurm:
        failed.append(f"Slurm's own logs are in {args.out / 'logs' / 'slurm'}")
    sys.exit("\n".join(failed) or status)


if __name__ == "__main__":
    main()
