import importlib
import shutil

import pytest
import torch

import harness
import recipe

torch.set_num_threads(1)


def pytest_generate_tests(metafunc):
    """A file that tests only what the scripts share names one of them in its SCRIPTS."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "script" in metafunc.fixturenames and not any("script" in x.args[0] for x in marks):
        names = getattr(metafunc.module, "SCRIPTS", harness.TWO)
        metafunc.parametrize("script", names, indirect=True)


@pytest.fixture(scope="session")
def script(request):
    return importlib.import_module(request.param)


@pytest.fixture
def domain_script():
    return importlib.import_module("ppo_gnn_domain")


@pytest.fixture
def task_script():
    return importlib.import_module("ppo_cnn_task")


@pytest.fixture
def gnn_script():
    return importlib.import_module("ppo_gnn_domain")


@pytest.fixture
def make(tmp_path):
    """From recipes and a script's name to the variant, as a module."""

    def variant(names, base):
        path = tmp_path / f"{base}_{names.replace('+', '_')}.py"
        path.write_text(recipe.apply(names, harness.ROOT / f"{base}.py"))
        return harness.load(path)

    return variant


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
