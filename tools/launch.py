"""Run a list of training jobs to their end, on this machine or as a Slurm job array."""

import os
import subprocess
import sys
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Job:
    script: Path
    flags: list[str]
    run_dir: Path

    @property
    def command(self) -> list[str]:
        """The same command starts the run and resumes it."""
        return [sys.executable, str(self.script), *self.flags, "--run-dir", str(self.run_dir), "--resume"]

    @property
    def log(self) -> Path:
        return self.run_dir.parent / "logs" / f"{self.run_dir.name}.log"

    @property
    def finished(self) -> bool:
        return (self.run_dir / "finished").exists()

    def start(self, **variables: str) -> subprocess.Popen:
        with open(self.log, "ab") as log:
            environment = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
            return subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def __call__(self) -> None:
        """What a Slurm task does."""
        if self.start().wait():
            raise RuntimeError(f"the run failed; see {self.log}")

    def checkpoint(self) -> Any:
        """With this method, submitit requeues a job that is pre-empted or out of time. The run saves its own state."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def visible_gpus() -> list[str]:
    import torch

    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def run_locally(jobs: list[Job], workers: int) -> Generator[Job]:
    """Yields each job as it ends, however it ends. Each worker keeps to one GPU."""
    waiting, gpus = list(jobs), visible_gpus()
    running: dict[int, tuple[Job, subprocess.Popen]] = {}
    try:
        while waiting or running:
            for worker in range(workers):
                if worker in running and running[worker][1].poll() is not None:
                    yield running.pop(worker)[0]
                if worker not in running and waiting:
                    job, gpu = waiting.pop(0), {"CUDA_VISIBLE_DEVICES": gpus[worker % len(gpus)]} if gpus else {}
                    running[worker] = job, job.start(**gpu)
            time.sleep(0.2)
    finally:
        for _, process in running.values():
            process.kill()  # safe at any moment: a run goes on from its last checkpoint
            process.wait()


def run_on_slurm(jobs: list[Job], partition: str | None, minutes: int, gpus: int, memory_gb: int) -> Generator[Job]:
    """Yields each job as it leaves the queue. Stopping this process cancels the array."""
    import cloudpickle
    import submitit

    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # a node cannot import this module
    executor = submitit.SlurmExecutor(jobs[0].log.parent / "slurm", max_num_timeout=1000)
    executor.update_parameters(job_name="mp-ppo", partition=partition, time=minutes, mem=f"{memory_gb}G")
    executor.update_parameters(cpus_per_task=1, gpus_per_node=gpus or None, signal_delay_s=20)
    queued = {task.job_id: job for task, job in zip(executor.submit_array(jobs), jobs, strict=True)}
    try:
        while queued:
            time.sleep(5)
            # squeue, because submitit's own wait needs sacct to notice a job that died without a result
            queue = subprocess.run(["squeue", "--me", "--array", "-h", "-o", "%i"], capture_output=True, text=True)
            if queue.returncode == 0:  # a busy controller is no sign that the jobs have ended
                for job_id in queued.keys() - set(queue.stdout.split()):
                    yield queued.pop(job_id)
    finally:
        if queued:
            subprocess.run(["scancel", *queued])
