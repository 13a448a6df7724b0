import importlib
import shutil

import pytest
import torch

import harness

torch.set_num_threads(1)


@pytest.fixture(scope="session", params=harness.NAMES)
def script(request):
    return importlib.import_module(request.param)


@pytest.fixture(params=[name for name in harness.NAMES if "domain" in name])
def domain_script(request):
    return importlib.import_module(request.param)


@pytest.fixture(params=[name for name in harness.NAMES if "task" in name])
def task_script(request):
    return importlib.import_module(request.param)


@pytest.fixture(params=[name for name in harness.NAMES if "gnn" in name])
def gnn_script(request):
    return importlib.import_module(request.param)


@pytest.fixture(scope="session")
def finished_run(script, tmp_path_factory):
    """An unbroken tiny run of `script`. Tests that change it take a copy."""
    run_dir = tmp_path_factory.mktemp("finished") / "run"
    harness.train(script, run_dir)
    return run_dir


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")
