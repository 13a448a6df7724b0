"""A script runs away from the checkout: as a lone copy, and installed."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from harness import NAMES, ROOT, assert_same_run, run, tiny, train

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_a_lone_copy_under_another_name(script, finished_run, tmp_path):
    shutil.copy(script.__file__, tmp_path / "my idea.py")
    assert run(tmp_path / "my idea.py", *tiny(script), cwd=tmp_path).code == 0
    (run_dir,) = tmp_path.glob("runs/*__my idea__1__*")
    assert_same_run(run_dir, finished_run)


def test_the_header_lists_just_what_the_script_imports(script):
    source = Path(script.__file__).read_text()
    header = re.match(r"# /// script\n(.*?)# ///\n", source, re.DOTALL)[1]
    listed = tomllib.loads(re.sub(r"(?m)^# ?", "", header))["dependencies"]
    nodes = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    modules = {
        getattr(node, "module", node.names[0].name).split(".")[0] for node in nodes
    } - sys.stdlib_module_names
    packages = {name.replace("PIL", "pillow").replace("_", "-") for name in modules} | {
        "tensorboard"
    }
    assert {line.split(">=")[0] for line in listed} == packages and set(listed) <= set(
        PROJECT["dependencies"]
    )


def test_every_dependency_is_pinned():
    pinned = re.findall(r"(?m)^(\S+)==", (ROOT / "requirements.txt").read_text())
    assert sorted(pinned) == sorted(line.split(">=")[0] for line in PROJECT["dependencies"])


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def wheel(source):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    identity = "-c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"
    for command in "init", "add .", f"{identity} commit -m test":
        call("git", *command.split(), cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_install_outside_the_checkout(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for path in *ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE":
        shutil.copy(path, source)
    options = "--no-deps --no-index --no-build-isolation --target".split()
    call(sys.executable, "-m", "pip", "install", *options, site, package(source))
    shutil.rmtree(source)
    (installed,) = metadata.distributions(path=[str(site)])
    commands = {entry.name: entry.value for entry in installed.entry_points}
    assert commands == {name: f"{name}:main" for name in [*NAMES, "analyze"]}
    for name in NAMES:
        train(site / f"{name}.py", tmp_path / "runs" / name, "--total-timesteps", 32)
    printed = call(
        site / "bin" / "analyze", "runs", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert all(f"{name} has" in printed for name in NAMES)
