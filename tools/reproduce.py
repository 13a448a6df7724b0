"""Train a grid of runs, then analyse it. Started again, it keeps the runs that it has.

A suite of tools/sweep/suites.py:
    python tools/reproduce.py paper
Your own script, with its flags:
    python tools/reproduce.py --script mine.py --seeds 1-10 -- --heads 4
Your own script on the tier `sequence` or `stream`, beside the published methods:
    python tools/reproduce.py sequence --script mine.py
The same on tasks of your own, with the references that they need:
    python tools/reproduce.py sequence --script mine.py -- --env-ids A-v0 B-v0 --task-steps 20000
One of its flags, tuned on other seeds:
    python tools/reproduce.py sequence --script mine.py --tune my-coef=0.1,1,10
Every combination of some flags' values:
    python tools/reproduce.py --script mine.py --grid gamma=0.9,0.99 --grid norm-adv=true,false
As a Slurm job array:
    python tools/reproduce.py paper --slurm --partition gpu --gpus 1
"""

import argparse
import contextlib
import hashlib
import importlib.util
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import recipe
from sweep import failures, pack, progress, tiers, tune
from sweep.entry import Entry
from sweep.grid import clash, parse_axis
from sweep.launch import VARIABLES, Job, default_workers, run_locally, run_on_slurm, slurm_logs
from sweep.plan import Plan, make_plan, write_snapshots
from sweep.suites import SUITES, analysis_flags, design_of

TOOLS = Path(__file__).resolve().parent
ROOT = TOOLS.parent
sys.path.append(str(ROOT))  # for analyze.py
MAX_RUNS = 10_000
MAX_SEED = 2**32 - 1


# ==== The command line ============================================================================
def seed_list(text: str) -> list[int]:
    seeds: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip())
        listed = range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0)
        if not listed:
            problem = f"{text!r} is not a list of seeds such as 1-5 or 1,3,8-10"
            raise argparse.ArgumentTypeError(problem)

        seeds.update(listed[: MAX_RUNS + 1])  # enough to tell that there are too many
        if len(seeds) > MAX_RUNS:
            raise argparse.ArgumentTypeError(f"the limit is {MAX_RUNS:,} runs at a time")
        if listed[-1] > MAX_SEED:
            raise argparse.ArgumentTypeError(f"a seed is at most 2**32 - 1, not {listed[-1]}")
    return sorted(seeds)


def user_path(text: str) -> Path:
    """A shell leaves the ~ of --out=~/x alone."""
    expanded = os.path.expanduser(text)
    if re.match(r"~[^/]*/", expanded):
        raise argparse.ArgumentTypeError(f"{text!r} starts in an unknown user's home")
    path = Path(expanded)
    if str(path).startswith(("-", "~")):
        return path.absolute()  # or a script would take it for a flag, or for a home folder
    return path


def script_path(text: str) -> Path:
    """A file of yours, or else the project's own script of that name."""
    return recipe.script_path(text) if not user_path(text).exists() else user_path(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suite", nargs="?", choices=SUITES)
    add("--script", type=script_path, help="sweep this script; its flags go after --")
    add("--seeds", type=seed_list, help="such as 1-10 or 1,3,8 (default: the suite's, or 1-5)")
    add("--only", action="append", metavar="LABEL", help="run this entry of the suite; repeatable")
    add(
        "--grid",
        type=parse_axis,
        action="append",
        default=[],
        metavar="FLAG=A,B",
        help="run each of these values; repeat it for every combination",
    )
    add(
        "--baseline",
        action="append",
        default=[],
        metavar="ARM",
        help="on a tier, also hold --script against this method, trained if need be; repeatable",
    )
    add(
        "--tune",
        type=parse_axis,
        metavar="FLAG=A,B",
        help="on a tier, try these values of --script on seeds 101 and 102",
    )
    add("--out", type=user_path, help="folder for the runs and the report (default: runs/SUITE)")
    add(
        "--pack",
        type=user_path,
        metavar="FILE.zip",
        help="skip the runs that this zip holds, add the others as they finish, and analyse it",
    )
    add("--workers", type=int, help="local runs at a time (default: one a core, up to 4 a GPU)")
    add("--resume", action="store_true", help="keep earlier runs of your code: it has not changed")
    add("--resume-edited", action="store_true", help="also let them go on from their checkpoints")
    add("--dry-run", action="store_true", help="print the commands, and change nothing")
    add("--slurm", action="store_true", help="submit a Slurm job array, and wait for it")
    add("--partition", help="Slurm partition (default: the cluster's)")
    add("--time", type=int, default=120, help="minutes for a Slurm job; past them it is requeued")
    add("--gpus", type=int, default=0, help="GPUs for each Slurm job")
    add("--memory", type=int, default=4, help="GB for each Slurm job")
    return parser


def complaint(args: argparse.Namespace) -> str | None:
    counts = (args.workers, args.time, args.memory)
    if any(count is not None and count < 1 for count in counts) or args.gpus < 0:
        return "--workers, --time and --memory must be 1 or more, and --gpus 0 or more"
    if args.partition and not re.fullmatch(r"[\w.,+@:-]+", args.partition):
        return f"--partition {args.partition!r} is not a partition's name"
    if args.pack and args.pack.suffix != ".zip":
        return f"--pack needs a name that ends in .zip, not {args.pack}"
    labels = list(dict.fromkeys(entry.label for entry in args.entries))
    if unknown := set(args.only or ()) - set(labels):
        known = ", ".join(labels) or "none in a sweep"
        return f"--only {min(unknown)} is not one of the suite's entries: {known}"

    runs = len(args.seeds)
    if args.suite:
        runs *= sum(len(entry.encoders) for entry in args.entries if is_chosen(args, entry))
    runs *= math.prod(len(axis.values) for axis in args.grid)
    if runs > MAX_RUNS:
        return f"that makes {runs:,} runs; the limit is {MAX_RUNS:,} runs at a time"

    if args.slurm and not args.dry_run:
        if not (importlib.util.find_spec("submitit") and shutil.which("sbatch")):
            return "--slurm needs Slurm's sbatch on the PATH, and a package: pip install submitit"
    return clash(args.grid, args.flags)


def is_chosen(args: argparse.Namespace, entry: Entry) -> bool:
    return not args.only or entry.label in args.only


def published_runs(tier: str) -> list[Path]:
    """In a checkout, or installed."""
    return [*ROOT.glob(f"docs/results/{tier}/runs.zip"), *TOOLS.glob(f"results/{tier}/runs.zip")]


def flags_of(script: Path) -> list[str]:
    """The words of its --help."""
    command = [sys.executable, str(script), "--help"]
    answer = subprocess.run(command, capture_output=True, env=os.environ | VARIABLES)
    if answer.returncode:
        cause = failures.last_error(answer.stderr.decode(errors="replace"))
        raise ValueError(f"{script} does not start: {cause}")
    return answer.stdout.decode(errors="replace").split()


def join_a_tier(args: argparse.Namespace) -> None:
    """The user's flags may change the schedule. Their script gets it, and references on it."""
    tier = tiers.TIERS[args.suite]
    schedule, args.flags = tiers.split_flags(tier.schedule, args.flags)
    is_ours = schedule.flags() == tier.schedule.flags()
    args.entries = tiers.entries_of(tier, schedule)
    args.beside = []
    args.out = args.out or (None if is_ours or args.script else Path("runs", f"own-{args.suite}"))
    if not args.script:
        return

    if unknown := set(args.baseline) - set(tier.arms):
        raise ValueError(f"--baseline {min(unknown)} is none of {', '.join(tier.arms)}")
    if ("--looks" in flags_of(args.script)) != (args.suite == "stream"):
        kinds = "a script with the recipe `stream`, or one that imports mp_ppo.stream"
        raise ValueError(f"the tier `stream`, and no other, takes {kinds}")
    args.flags = tiers.with_a_free_name(tier, args.script.stem, args.flags)
    baselines = list(dict.fromkeys(["fine-tuning", *args.baseline, *[tier.best] * is_ours]))
    args.entries = [] if is_ours or args.tune else tiers.entries_of(tier, schedule, baselines)
    args.report_flags = analysis_flags(args.suite, baselines)
    args.beside = published_runs(args.suite) if is_ours else []
    for path in args.beside:
        args.report_flags += ["--beside", str(path)]
    if args.tune:
        schedule = schedule.first(tier.tuning_tasks)
        args.grid = [args.tune]
        args.measures = tier.measures
        args.report_flags = [word for x in tier.measures for word in ("--primary", x)]
    args.flags = [*shlex.split(schedule.flags()), *args.flags]
    if args.tune or not is_ours or args.suite != "sequence":  # a report takes in its whole folder
        kind = "tuning" if args.tune else args.suite if is_ours else f"own-{args.suite}"
        args.out = args.out or Path("runs", f"{args.script.stem}-{kind}")
    args.suite = None


def parse_args() -> argparse.Namespace:
    parser = make_parser()
    argv = sys.argv[1:]
    cut = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:cut])
    args.flags = [flag for flag in argv[cut + 1 :] if flag != "--resume-edited"]
    args.resume_edited = args.resume_edited or "--resume-edited" in argv  # it renames no folder
    args.resume = args.resume or args.resume_edited
    if not args.suite and not args.script:
        parser.error("name a suite, or give --script")
    if args.suite and args.script and args.suite not in tiers.TIERS:
        parser.error(f"--script goes with `sequence`, `stream` or no suite, not with {args.suite}")
    if (args.tune or args.baseline) and not (args.suite and args.script):
        parser.error("--tune and --baseline need `sequence` or `stream`, and --script")
    if args.tune and args.grid:
        parser.error("--tune takes one flag, and no --grid")

    args.seeds = args.seeds or design_of("tuning" if args.tune else args.suite).planned_seeds()
    args.entries = SUITES.get(args.suite, [])
    args.report_flags = []
    args.off_protocol = []
    args.beside = None  # on a tier, the published runs that its table also shows
    if args.suite in tiers.TIERS:
        try:
            join_a_tier(args)
        except (OSError, ValueError, argparse.ArgumentError) as error:
            parser.error(str(error))
    args.out = args.out or Path("runs", args.suite or args.script.stem)
    if problem := complaint(args):
        parser.error(problem)
    args.entries = [entry for entry in args.entries if is_chosen(args, entry)]
    return args


# ==== The study ===================================================================================
def train(args: argparse.Namespace, todo: list[Job]) -> None:
    if not todo:
        return

    todo[0].log.parent.mkdir(exist_ok=True)
    if args.slurm:
        ended = run_on_slurm(todo, args.partition, args.time, args.gpus, args.memory)
    else:
        ended = run_locally(todo, args.workers or default_workers("--no-cuda" not in args.flags))
    with contextlib.closing(ended), progress.shown(todo):
        for job in ended:
            if args.pack:
                pack.add_finished(args.pack, [job])


def unpacked(args: argparse.Namespace, jobs: list[Job]) -> list[Job]:
    held = pack.held(args.pack) if args.pack else set()
    return [job for job in jobs if job.run_dir.name not in held]


def without_hash(run: str) -> str:
    return re.sub(r"(__[0-9a-f]{8})?(__\d+)$", r"\2", run)


def report_paths(args: argparse.Namespace, plan: Plan) -> list[str]:
    held = pack.held(args.pack) if args.pack else set()  # those are read from the zip alone
    folders = [x.parent for x in sorted(args.out.rglob("config.json")) if x.parent.name not in held]
    runs = [*(args.pack / name for name in sorted(held)), *folders]
    planned = {job.run_dir.name for job in plan.jobs}
    paths = [args.pack, *folders] if held or args.pack and args.dry_run else [args.out]
    places = set(map(without_hash, planned))  # a run of other code or flags may stand in one
    kept = [run for run in runs if run.name in planned or without_hash(run.name) not in places]
    return list(map(str, kept if args.entries and kept != runs else paths))


def analysis_command(args: argparse.Namespace, plan: Plan) -> list[str]:
    command = [sys.executable, ROOT / "analyze.py", *report_paths(args, plan), *args.report_flags]
    command += [word for path in args.off_protocol for word in ("--beside", path)]
    command += ["--out", args.out / "report"]
    is_whole = not (args.only or args.flags or args.grid)  # a part may lack an arm or a score
    if args.suite and is_whole:
        command += analysis_flags(args.suite)
    return [str(word) for word in command]


def problems(args: argparse.Namespace, jobs: list[Job]) -> list[str]:
    jobs = unpacked(args, jobs)
    lines = failures.describe([job for job in jobs if not job.finished])
    if lines and args.slurm:
        lines.append(f"Slurm's own logs are in {slurm_logs(args.out / 'logs')}")
    if args.pack:
        lines += [f"not in {args.pack}: {job.run_dir}" for job in jobs if job.finished]
    return lines


def earlier_runs(args: argparse.Namespace, plan: Plan) -> set[str]:
    """Those that the user's code has trained, whatever their seeds. Only the user can vouch."""
    arms = {job.run_dir.name.rpartition("__")[0] for job in plan.own}
    held = pack.held(args.pack) if args.pack else set()
    found = {name for name in held if name.rpartition("__")[0] in arms}

    code = hashlib.sha256(recipe.read(args.script).encode()).hexdigest() if args.script else ""
    for folder in args.out.glob("*__*"):
        job = Job(Path(), [], folder)
        is_own = folder.name.rpartition("__")[0] in arms or job.config.get("script_sha256") == code
        if is_own and job.has_trained:
            found.add(folder.name)
    return found


def tuned_runs(args: argparse.Namespace, plan: Plan) -> dict[str, list[Path]]:
    """The runs of each value. A plan has the values in turn, seed by seed."""
    held = pack.held(args.pack) if args.pack else set()
    runs = [args.pack / x.run_dir.name if x.run_dir.name in held else x.run_dir for x in plan.jobs]
    return {value: runs[i :: len(args.tune.values)] for i, value in enumerate(args.tune.values)}


def add_to_the_report(args: argparse.Namespace, paths: list[str]) -> None:
    report = args.out / "report"
    if args.grid:
        importlib.import_module("sweep.picture").draw(paths, report)
    if args.beside is not None and not args.tune:
        tool = TOOLS / "benchmark.py"
        subprocess.run([sys.executable, tool, *paths, *args.beside, "--out", report])


def withhold_verdicts(args: argparse.Namespace, paths: list[str]) -> None:
    """A run that is off the stream's protocol only stands beside the others."""
    import analyze
    import benchmark

    runs, _ = analyze.read_runs([*paths, *args.beside])
    arms = {arm.label: arm for arm in analyze.make_arms(runs)}
    for label, fault in benchmark.faults(list(arms.values())).items():
        print(f"{label} gets no verdict: {fault}")
        args.off_protocol += [run.path for run in arms[label].runs]


def run_study(args: argparse.Namespace, plan: Plan) -> int | str:
    """Trains and analyses. Returns what went wrong, or else the analysis's exit status."""
    if not args.resume and (earlier := earlier_runs(args, plan)):
        other = "--out and --pack" if args.pack else "--out"
        return (
            f"error: there are {len(earlier)} earlier runs of your code, such as {min(earlier)}.\n"
            "If no module or data file that they use has changed, keep them with --resume.\n"
            f"Otherwise give another {other}."
        )

    jobs = unpacked(args, plan.jobs)
    skipped = len(plan.jobs) - len(jobs)
    write_snapshots(plan.snapshots)
    if args.pack:
        print(f"{args.pack} holds {skipped} of the {len(plan.jobs)} runs")
        pack.add_finished(args.pack, jobs)

    reused = skipped + sum(job.finished for job in jobs)
    print(f"{len(plan.jobs)} runs in {args.out}, {reused} of them finished", flush=True)
    todo = [job for job in jobs if not job.finished]
    train(args, todo)

    status = 1
    if skipped or any(job.finished for job in jobs):
        if args.beside is not None and not args.tune:
            withhold_verdicts(args, report_paths(args, plan))
        status = subprocess.run(analysis_command(args, plan)).returncode
    if status == 0:
        add_to_the_report(args, report_paths(args, plan))
    if args.tune and all(job.finished for job in jobs):
        print(tune.advice(args.tune, tuned_runs(args, plan), args.measures))
    if reused:
        print(f"{reused} of the {len(plan.jobs)} runs were reused, not trained now.")
    return "\n".join(problems(args, jobs)) or status


def how_to_go_on(jobs: list[Job], is_own: bool) -> str:
    command = "the same command with --resume" if is_own else "the same command"
    advice = f"stopped; {command} keeps the finished runs, and trains the others"
    if afresh := sum(job.starts_afresh for job in jobs):
        advice += f".\n{afresh} of them have edited code, and will start again from step 0. "
        advice += "If `kept` holds all that it remembers, --resume-edited lets them go on"
    return advice


def main() -> None:
    args = parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as for Ctrl-C: stop the runs first
    jobs: list[Job] = []
    try:
        plan = make_plan(args, ROOT)
        jobs = plan.jobs
        if args.dry_run:
            for job in unpacked(args, plan.jobs):
                print(shlex.join(job.command))
            print(shlex.join(analysis_command(args, plan)))
        else:
            sys.exit(run_study(args, plan))
    except KeyboardInterrupt:
        sys.exit(how_to_go_on(jobs, bool(jobs and plan.own)))
    except (OSError, RuntimeError) as error:  # the last when sbatch refuses a job
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
