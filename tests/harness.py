"""Runs a training script in a process of its own, and reads what it wrote."""

import importlib.util
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parent.parent
NAMES = ["ppo_cnn_domain", "ppo_gnn_domain", "ppo_cnn_task", "ppo_gnn_task"]
SMALL_TASKS = ["MiniGrid-GoToDoor-5x5-v0", "MiniGrid-Empty-5x5-v0", "MiniGrid-GoToObject-6x6-N2-v0"]
SHORT_STREAM = "--looks 2 --task-steps 64 --total-timesteps 384".split()  # after `tiny`

# These two hold every block of code, and dev/test_sync.py vouches for the rest.
TWO = ["ppo_gnn_domain", "ppo_cnn_task"]
on_all_four = pytest.mark.parametrize("script", NAMES, indirect=True)
FORMAT_1 = ROOT / "tests" / "fixtures" / "format1"
GUARD = 'if __name__ == "__main__":\n    main()\n'

# Each process is forked from one that has imported the libraries, which saves seconds a run.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    """
    torch torch._dynamo torch_geometric torch.utils.tensorboard minigrid tyro typeguard pandas
    filelock pytest
    """.split()
)


class Result(NamedTuple):
    code: int
    out: str
    err: str


def load(path):
    """A script as a module, wherever it lies."""
    spec = importlib.util.spec_from_file_location(f"loaded_{Path(path).stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def edited(name, path, *replacements):
    """A copy of the script `name` at `path`, with each (old, new) pair of texts replaced."""
    text = (ROOT / f"{name}.py").read_text()
    for old, new in replacements:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    path.write_text(text)
    return path


def child(path, flags, prepare, cwd, output):
    os.chdir(cwd)
    for descriptor, name in (1, "out"), (2, "err"):
        os.dup2(os.open(Path(output, name), os.O_WRONLY | os.O_CREAT), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = [str(path), *flags]
    sys.path.insert(0, str(Path(path).parent))  # as Python does for a script
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(path)
    for name, other in list(sys.modules.items()):  # or a run would keep the tests as its modules
        file = Path(vars(other).get("__file__") or "/site-packages")
        if other is not module and file.is_relative_to(ROOT) and "site-packages" not in file.parts:
            del sys.modules[name]
    source = Path(path).read_text("utf-8-sig").replace(GUARD, "")
    exec(compile(source, str(path), "exec"), vars(module))
    if prepare:
        prepare(module)
    module.main()


class Process:
    """`prepare(module)` runs in the new process before `main`, to inject a fault."""

    def __init__(self, script, *flags, prepare=None, cwd=None):
        self.output = tempfile.TemporaryDirectory()
        arguments = (
            getattr(script, "__file__", script),
            list(map(str, flags)),
            prepare,
            cwd or self.output.name,
        )
        self.process = PROCESSES.Process(target=child, args=(*arguments, self.output.name))
        self.process.start()

    def result(self):
        self.process.join(300)
        self.process.kill()
        with self.output as folder:
            return Result(
                self.process.exitcode,
                Path(folder, "out").read_text(),
                Path(folder, "err").read_text(),
            )


def run(script, *flags, **options):
    return Process(script, *flags, **options).result()


def tiny(script):
    """Flags for three phases of two rollouts each, on the CPU."""
    is_task = re.search("task|ppo_stream", Path(getattr(script, "__file__", script)).name)
    envs = ["--env-ids", *SMALL_TASKS] if is_task else ["--env-id", SMALL_TASKS[0]]
    sizes = "--num-envs 2 --num-steps 16 --phase-steps 64 --total-timesteps 192"
    sizes += " --num-minibatches 2 --update-epochs 1"
    return [*envs, *sizes.split(), "--eval-episodes", "2", "--no-cuda"]


def train(script, run_dir, *flags):
    """A tiny run that must succeed. Later flags override those of `tiny`."""
    result = run(script, *tiny(script), "--run-dir", run_dir, *flags)
    assert result.code == 0, result.err
    return result


def assert_refused(result, *words):
    assert result.code not in (0, None)
    assert "Traceback" not in result.err
    for word in words:
        assert word in result.err


def warnings_of(result):
    return [line for line in result.err.splitlines() if "warning" in line.lower()]


def table(run_dir, name):
    return pd.read_csv(run_dir / f"{name}.csv")


def config(run_dir):
    return json.loads((run_dir / "config.json").read_text())


def resume(script, run_dir, *flags, **options):
    return run(script, "--resume", "--run-dir", run_dir, *flags, **options)


def weights(run_dir, name="checkpoint.pt"):
    return torch.load(run_dir / name, weights_only=True, map_location="cpu")["agent"]


def scalars(run_dir):
    """What TensorBoard shows: (step, value) pairs for each tag."""
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def assert_same_run(a, b, logs=("episodes.csv", "evals.csv", "metrics.csv")):
    for name in logs:
        assert (a / name).read_bytes() == (b / name).read_bytes()
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
