"""Faults to inject into a training process. Each returns a `prepare` for `harness.Process`."""

import fcntl
import itertools
import os
import resource
import signal
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch


def _intercept(name, call, action, module):
    *path, attribute = name.split(".")
    owner = module
    for part in path:
        owner = getattr(owner, part)
    original, calls = getattr(owner, attribute), itertools.count(1)

    def replacement(*args, **kwargs):
        return (
            action(original, *args, **kwargs) if next(calls) == call else original(*args, **kwargs)
        )

    setattr(owner, attribute, replacement)


def at(name, call, action):
    """Do `action` in place of that call, counted from 1, of the script's function `name`."""
    return partial(_intercept, name, call, action)


def kill(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def ctrl_c(*_, **__):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)


def hang(*_, **__):
    Path("hanging").touch()
    time.sleep(300)


def suspend(function, *args):
    """Wait, as a suspended process does, until the test removes the file `suspended`."""
    Path("suspended").touch()
    while Path("suspended").exists():
        time.sleep(0.02)
    return function(*args)


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def disk_fills(size, function, *args):
    limit_files(size)
    return function(*args)


def _without_locks(number, module):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    fcntl.flock = flock


def without_locks(number):
    return partial(_without_locks, number)


def _bf16(native, module):
    torch.cpu.get_capabilities = lambda: {"avx512_bf16": native}


def cpu(has_bf16):
    return partial(_bf16, has_bf16)


def nan_loss(ppo_loss, *args):
    loss, stats = ppo_loss(*args)
    return loss * torch.nan, stats


def without_wandb(module):
    sys.modules["wandb"] = None


@contextmanager
def half_a_write(opened, run, name, mode):
    """The process dies with half of the new bytes on the disk."""
    path = run.dir / name
    start = path.stat().st_size if mode == "a" else 0
    with opened(run, name, mode) as file:
        yield file
    os.truncate(path, (start + path.stat().st_size) // 2)
    kill()


def room_for_three_bytes(save, run):
    limit_files((run.dir / "episodes.csv").stat().st_size + 3)
    run.rows = {"episodes": run.rows["episodes"]}
    try:
        return save(run)
    finally:
        limit_files(resource.RLIM_INFINITY)
