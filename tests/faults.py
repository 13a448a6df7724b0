"""Faults to inject into a training process. Each returns a `prepare` for `harness.Process`."""

import fcntl
import itertools
import os
import resource
import signal
import sys
import time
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


def two_threads(module):
    os.environ["OMP_NUM_THREADS"] = "2"
    torch.set_num_threads(2)


def nan_loss(ppo_loss, *args):
    loss, stats = ppo_loss(*args)
    return loss * torch.nan, stats


def without_wandb(module):
    sys.modules["wandb"] = None


def half_a_write(write, path, mode, data):
    write(path, mode, data[: len(data) // 2])
    kill()


def room_for_three_bytes(append, run, name, rows):
    limit_files((run.dir / f"{name}.csv").stat().st_size + 3)
    try:
        return append(run, name, rows)
    finally:
        limit_files(resource.RLIM_INFINITY)
