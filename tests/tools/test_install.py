"""A script runs away from the checkout: as a lone copy, and installed."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import analyze
import benchmark
from harness import NAMES, ROOT, assert_same_run, config, run, tiny
from own_project import FLAGS, write_project

SCRIPTS = ["ppo_gnn_domain"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_a_lone_copy_under_another_name(script, finished_run, tmp_path):
    shutil.copy(script.__file__, tmp_path / "my idea.py")
    assert run(tmp_path / "my idea.py", *tiny(script), cwd=tmp_path).code == 0
    (run_dir,) = tmp_path.glob("runs/*__my_idea__1__*")
    assert_same_run(run_dir, finished_run)


def test_every_dependency_is_pinned():
    pinned = re.findall(r"(?m)^(\S+)==", (ROOT / "requirements.txt").read_text())
    assert sorted(pinned) == sorted(line.split(">=")[0] for line in PROJECT["dependencies"])


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_an_install_gives_every_command(tmp_path):
    source = tmp_path / "source"
    site = tmp_path / "site"
    for folder in "tools", "recipes", "envs", "docs/results/sequence", "docs/results/stream":
        shutil.copytree(ROOT / folder, source / folder)
    for path in *ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE":
        shutil.copy(path, source)
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    options = "--no-deps --no-index --target".split()
    call(sys.executable, "-m", "pip", "install", *options, site, *source.glob("dist/*.whl"))
    shutil.rmtree(source)

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    def command(line):
        name, *words = line.split()
        return call(site / "bin" / name, *words, **options)

    assert all((site / "bin" / name).exists() for name in [*NAMES, "analyze"])
    flags = " ".join([*tiny("domain"), "--total-timesteps 64"])
    command(f"ppo_cnn_domain {flags} --run-dir first")
    assert config(tmp_path / "first")["fingerprint"]["modules"] == ""
    command("mp-ppo-recipe make small_cnn+text ppo_cnn_domain.py --out mine.py")
    assert "sequence/runs.zip" in command("mp-ppo-reproduce sequence --script mine.py --dry-run")

    command(f"ppo_cnn_domain {flags} --env-id envs.match:Match-v0 --eval-episodes 0")

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    short = "--env-ids envs.cue:Cue-v0 --looks 2 --task-steps 1000 --phase-steps 1000"
    flags = f"{short} --total-timesteps 2000 --eval-episodes 1 --run-dir sb3".split()
    call(sys.executable, "examples/sb3_stream.py", *flags, **options)
    assert list(benchmark.table(analyze.load(tmp_path / "sb3"))["Told"]) == ["nothing"]

    short = "--env-ids MiniGrid-Empty-5x5-v0 --looks 2 --task-steps 200 --phase-steps 200"
    flags = f"{short} --total-timesteps 400 --eval-episodes 1 --run-dir walker".split()
    call(sys.executable, "examples/hierarchical_stream.py", *flags, **options)
    steps = (1 - analyze.evaluations(tmp_path / "walker").query("success > 0")["return"]) / 0.009
    assert len(steps) > 0 and (steps - steps.round()).abs().max() < 1e-6  # not discounted

    write_project(tmp_path)
    flags = " ".join(FLAGS)
    sweep = f"mp-ppo-reproduce --script ppo_cnn_task.py --seeds 1 -- {flags}"
    assert "report.md" in command(sweep)
    (folder,) = tmp_path.glob("runs/ppo_cnn_task/*__1")
    assert "return 0.250" in command(f"mp-ppo-evaluate {folder}")


def test_make_leaves_no_venv_of_a_python_that_is_too_old(tmp_path):
    for name in "Makefile", "requirements.txt":
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10)")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    command = ["make", "install", f"PYTHON={sys.executable}"]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode and "3.11 or newer" in result.stderr
    assert not (tmp_path / ".venv").exists()
