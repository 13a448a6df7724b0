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


def before_a_move(number, action):
    """Do `action` as the checkpoint of that number, counted from 0, is about to take its place."""
    return partial(_before_a_move, number, action)


def _before_a_move(number, action, module):
    replace, checkpoints = os.replace, itertools.count()

    def replacement(draft, path):
        if Path(path).name == "checkpoint.pt" and next(checkpoints) == number:
            action()
        replace(draft, path)

    os.replace = replacement


def _half_a_write(call, module):
    fsync, calls = os.fsync, itertools.count(1)
    sizes = {}

    def replacement(file):
        size = os.path.getsize(file.name)
        if next(calls) == call:
            start = sizes.get(file.name, size) if file.mode == "a" else 0
            os.truncate(file.name, (start + size) // 2)
            kill()
        sizes[file.name] = size
        fsync(file)

    os.fsync = replacement


def half_a_write(call):
    """At that write, the process dies with half of the new bytes on the disk."""
    return partial(_half_a_write, call)


def room_for_three_bytes(save, run):
    limit_files((run.dir / "episodes.csv").stat().st_size + 3)
    run.rows = {"episodes": run.rows["episodes"]}
    try:
        return save(run)
    finally:
        limit_files(resource.RLIM_INFINITY)


def windows(module):
    """There, a rename never overwrites, and a file that is open cannot be replaced."""
    rename, replace = os.rename, os.replace

    def strict_rename(old, new):
        if os.path.exists(new):
            raise FileExistsError(new)
        rename(old, new)

    def strict_replace(old, new):
        held = {os.path.realpath(link) for link in Path("/proc/self/fd").glob("*")}
        if held & {os.path.realpath(old), os.path.realpath(new)}:
            raise PermissionError(new)
        replace(old, new)

    os.rename, os.replace = strict_rename, strict_replace
