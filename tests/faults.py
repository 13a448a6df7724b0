"""Faults to inject into a training process. Each returns a `prepare` for `harness.Process`."""

import itertools
import os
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
        return action(original, *args, **kwargs) if next(calls) == call else original(*args, **kwargs)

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


def half_a_checkpoint(save, data, file):
    save(data, file)
    file.truncate(file.tell() // 2)
    file.flush()
    kill()


def half_a_row(log, run, name, rows, scalars):
    log(run, name, rows, scalars)
    path = run.dir / f"{name}.csv"
    os.truncate(path, path.stat().st_size - 3)
    kill()


def nan_loss(ppo_loss, *args):
    loss, stats = ppo_loss(*args)
    return loss * torch.nan, stats


def without_wandb(module):
    sys.modules["wandb"] = None
