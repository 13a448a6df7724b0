"""Run a list of training jobs to their end, on this machine or as a Slurm job array."""

import hashlib
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock

# The launcher's own lines in a job's log. They part one attempt from the next.
ATTEMPT = "==== attempt: "
EXIT = "==== exit status: "
# A log is up to date, and in UTF-8 whatever the locale. A set of strings has one order.
VARIABLES = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
VARIABLES["PYTHONHASHSEED"] = "0"
SLURM_RESTARTS = 3  # or a run that is longer than a Slurm job would start afresh for ever
SQUEUE_TRIES = 60  # five minutes
# Runs a snapshot as if it lay where the original does, so that it finds the modules and data there.
RUNNER = """import os, sys
_, __file__, _snapshot, *_flags = sys.argv
sys.argv = [__file__, *_flags]
sys.path[0] = os.path.dirname(os.path.realpath(__file__))
exec(compile(open(_snapshot, "rb").read(), _snapshot, "exec"))
"""


def childrens_seconds() -> float:
    """The CPU time of all processes that have been waited for. On Windows it stays 0."""
    return os.times().children_user + os.times().children_system


@dataclass
class Job:
    script: Path
    flags: list[str]
    run_dir: Path
    original: Path | None = None  # of which `script` is a snapshot
    is_trusted: bool = False  # whether edited code may go on from its checkpoint
    is_fresh: bool = False  # whether this attempt began at step 0
    restarts: int = 0  # by Slurm

    @property
    def command(self) -> list[str]:
        """The same command starts the run and resumes it."""
        trust = ["--resume-edited"] if self.is_trusted and self.needs_trust else []
        where = ["--run-dir", str(self.run_dir), "--resume"]
        return [sys.executable, str(self.script), *self.flags, *trust, *where]

    @property
    def runner_command(self) -> list[str]:
        python, *arguments = self.command
        return [python, "-c", RUNNER, str((self.original or self.script).absolute()), *arguments]

    @property
    def config(self) -> dict[str, Any]:
        """Empty where no run has begun, or the script itself will say what is wrong."""
        try:
            return dict(json.loads((self.run_dir / "config.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    @property
    def has_trained(self) -> bool:
        return self.finished or self.config.get("step", 0) > 0

    @property
    def needs_trust(self) -> bool:
        """An edited script, or a module of the user's, may hold state that a checkpoint lacks."""
        config = self.config
        return bool(config.get("edited") or config.get("fingerprint", {}).get("modules"))

    @property
    def starts_afresh(self) -> bool:
        return self.has_trained and not self.finished and self.needs_trust and not self.is_trusted

    @property
    def log(self) -> Path:
        return self.run_dir.parent / "logs" / f"{self.run_dir.name}.log"

    @property
    def finished(self) -> bool:
        return (self.run_dir / "finished").exists()

    def note(self, line: str) -> None:
        with open(self.log, "ab") as log:
            log.write(os.fsencode(f"\n{line}\n"))  # a progress bar leaves its line open

    def set_aside(self) -> None:
        """Make room for a fresh start. A run that is alive stays, and refuses a second writer."""
        try:
            with filelock.FileLock(self.run_dir / ".lock", blocking=False):
                shelf = self.run_dir.parent / "interrupted"
        except filelock.Timeout:
            return
        places = (shelf / f"{self.run_dir.name}-{number}" for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        os.renames(self.run_dir, place)
        self.note(f"edited code starts afresh; the interrupted run is now {place}")

    def start(self, **variables: str) -> subprocess.Popen:
        if self.starts_afresh and self.restarts <= SLURM_RESTARTS:
            self.set_aside()
        self.is_fresh = not self.has_trained
        self.note(ATTEMPT + shlex.join(self.command))
        with open(self.log, "ab") as log:
            return subprocess.Popen(
                self.runner_command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | VARIABLES | variables,
            )

    def status(self, wait: Callable[[], int | None]) -> int | None:
        """A run that was trained in one go gets its minutes of CPU time, in the file `finished`."""
        before = childrens_seconds()
        status = wait()
        seconds = childrens_seconds() - before
        if status is not None:
            self.note(f"{EXIT}{status}")
        if status == 0 and seconds and self.is_fresh and self.finished:
            (self.run_dir / "finished").write_text(f"{seconds / 60:.3f}\n")
        return status

    def __call__(self) -> None:
        """What a Slurm task does."""
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        if self.status(self.start().wait):
            raise RuntimeError(f"the run failed; see {self.log}")

    def checkpoint(self) -> Any:
        """Lets submitit requeue a job that is out of time. The run saves its own state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class Running(NamedTuple):
    job: Job
    process: subprocess.Popen


def visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return listed.split(",")[:count]
    return [str(index) for index in range(count)]


def default_workers(use_gpus: bool) -> int:
    """One for each core. A GPU takes a process for each 2 GB, and four at most."""
    import torch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    gpus = range(torch.cuda.device_count() if use_gpus and torch.cuda.is_available() else 0)
    if not gpus:
        return cores or 1
    memory = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
    return min(cores or 1, len(gpus) * max(1, min(4, memory // 2**31)))


def run_locally(jobs: list[Job], workers: int) -> Generator[Job]:
    """Yields each job as it ends, however it ends. Each worker keeps to one GPU."""
    waiting = list(jobs)
    gpus = visible_gpus()
    running: dict[int, Running] = {}  # by worker
    try:
        while waiting or running:
            ended = []
            for worker, (job, process) in list(running.items()):
                if job.status(process.poll) is not None:
                    ended.append(job)
                    del running[worker]

            for worker in range(min(workers, len(jobs))):
                if waiting and worker not in running:
                    job = waiting.pop(0)
                    variables = {}
                    if gpus:
                        variables["CUDA_VISIBLE_DEVICES"] = gpus[worker % len(gpus)]
                    running[worker] = Running(job, job.start(**variables))

            yield from ended  # only now, so that no worker waits for the caller
            time.sleep(0.1)
    finally:
        for _, process in running.values():
            process.kill()  # safe at any moment: a run goes on from its last checkpoint
            process.wait()


def in_the_queue() -> set[str]:
    """Asks squeue, because submitit needs sacct to notice a job that died without a result."""
    # Without --all it omits hidden partitions, and SQUEUE_* variables filter its list.
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    variables = {name: x for name, x in os.environ.items() if not name.startswith("SQUEUE_")}
    for _ in range(SQUEUE_TRIES):
        queue = subprocess.run(command, capture_output=True, text=True, env=variables)
        if queue.returncode == 0:
            break
        time.sleep(5)  # a busy controller is no sign that the jobs have ended
    queue.check_returncode()
    return set(queue.stdout.split())


def slurm_logs(logs: Path) -> Path:
    """Its name goes into the sbatch file, where %, quotes and line breaks would not stay text."""
    folder = logs.absolute() / "slurm"
    if re.search(r"[%\\\"'\x00-\x1f]", str(folder)):
        return Path.home() / ".cache" / "mp-ppo" / hashlib.sha256(bytes(folder)).hexdigest()[:16]
    return folder


def run_on_slurm(
    jobs: list[Job], partition: str | None, minutes: int, gpus: int, memory_gb: int
) -> Generator[Job]:
    """Yields each job as it leaves the queue. Stopping this process cancels the array."""
    import cloudpickle
    import submitit

    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # a node cannot import this module
    executor = submitit.SlurmExecutor(slurm_logs(jobs[0].log.parent), max_num_timeout=1000)
    executor.update_parameters(
        job_name="mp-ppo",
        partition=partition,
        time=minutes,
        mem=f"{memory_gb}G",
        cpus_per_task=1,
        gpus_per_node=gpus or None,
        signal_delay_s=20,
        additional_parameters={"requeue": True},  # some clusters forbid it unless asked
    )

    for job in jobs:
        job.note(ATTEMPT + "submitted to Slurm")  # it may never start
    tasks = executor.submit_array(jobs)
    queued = {task.job_id: job for task, job in zip(tasks, jobs, strict=True)}
    try:
        while queued:
            time.sleep(5)
            for job_id in set(queued) - in_the_queue():
                yield queued.pop(job_id)
    except subprocess.CalledProcessError as error:
        queued.clear()  # they may be running well
        advice = "The jobs go on. Once they have ended, the same command makes the report"
        raise RuntimeError(f"squeue keeps failing: {error.stderr.strip()}. {advice}") from error
    finally:
        if queued:
            subprocess.run(["scancel", *queued])
