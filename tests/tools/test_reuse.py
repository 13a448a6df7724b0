"""A sweep reuses a run for its code, flags and files, and never for its name."""

import json
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest

from harness import ROOT, contents, edited, load
from own_project import FLAGS, SECRET, final_return, write_project
from studies import finished, launcher
from sweep import plan, suites
from sweep.launch import Job

RESULTS = ROOT / "docs" / "results"
SWEEP = f"--seeds 1 -- {' '.join(FLAGS)}"


@pytest.fixture
def command(tmp_path, monkeypatch):
    write_project(tmp_path)
    return launcher(tmp_path, monkeypatch)


def planned(command, capsys, line, **options):
    capsys.readouterr()
    assert not command(f"--dry-run {line}", **options)
    *runs, analysis = map(shlex.split, capsys.readouterr().out.splitlines())
    return [Path(run[-2]).name for run in runs], analysis


def test_a_sweep_follows_the_users_files_and_copies_none(command, capsys):
    """The script opens data beside itself too, and lies in another folder than the sweep's."""
    Path("code").mkdir()
    for name in "my_envs.py", "my_secrets.py", "level.txt":
        shutil.move(name, "code")
    reads = "import tyro\n\nPath(__file__).with_name('level.txt').read_text()\n"
    edited("ppo_cnn_task", Path("code/mine.py"), ("import tyro\n", reads))
    line = f"--script code/mine.py {SWEEP}"
    assert command(line) == 0

    Path("room.json").write_text('{"pay": 0.5}')
    assert command(line, root=ROOT) == 0
    assert sorted(map(final_return, finished())) == [0.25, 0.5]
    assert Path("runs/mine/report/report.md").read_text().count("mine (files=") > 1
    assert not any(SECRET.encode() in data for data in contents(Path("runs")).values())

    Path("room.json").write_text('{"pay": 0.25}')
    assert planned(command, capsys, line)[0] == [min(finished(), key=final_return).name]


def test_the_projects_script_finds_a_module_in_the_current_folder(command, capsys):
    assert command(f"--script ppo_cnn_task.py {SWEEP}") == 0
    assert list(Path("runs/ppo_cnn_task").glob("*/finished"))


def test_a_sweep_says_when_a_file_changes_under_it(command, capsys):
    mark = "    # EDIT: what must be kept"
    edit = f"    os.system('echo >> room.json; echo [ > mine.py')\n{mark}"
    edited("ppo_cnn_task", Path("mine.py"), (mark, edit))
    assert command(f"--script mine.py --workers 1 {SWEEP.replace('1', '1-2', 1)}") == 0
    assert "a file changed while 2 of the runs" in capsys.readouterr().out


def test_an_interrupted_run_with_own_modules_starts_afresh(tmp_path):
    job = Job(Path("mine.py"), [], tmp_path)
    assert job.is_resumable
    (tmp_path / "config.json").write_text('{"first_files": {"my_envs.py": "0"}}')
    assert not job.is_resumable
    job.flags.append("--resume-edited")
    assert job.is_resumable


def test_another_suites_zip_lends_no_run_and_gets_no_verdict(command, capsys):
    runs, analysis = planned(command, capsys, f"sb3 --pack {RESULTS}/paper/runs.zip")
    assert len(runs) == 30 and not any("runs.zip" in word for word in analysis)


def test_an_edited_script_takes_no_run_of_the_released_one(command, capsys):
    for name in "ppo_cnn_domain", "ppo_gnn_domain":
        shutil.copy(ROOT / f"{name}.py", ".")
    edited("ppo_cnn_domain", Path("ppo_cnn_domain.py"), ("eps=1e-5", "eps=1e-8"))
    line = f"retraining --pack {RESULTS}/retraining/runs.zip"
    runs, analysis = planned(command, capsys, line, root=Path.cwd())
    assert [name[:7] for name in runs] == ["ppo_cnn"] * 5
    assert sum("runs.zip/ppo_gnn" in word for word in analysis) == 5


def test_each_published_run_has_its_suites_code_and_flags(command, monkeypatch, tmp_path):
    """The scripts are asked in this process, which saves starting one for each suite."""

    def intentions(jobs, sources):
        for job, source in zip(jobs, sources, strict=True):
            (tmp_path / job.script.name).write_bytes(source)
            monkeypatch.setattr("sys.argv", ["script", *job.flags])
            args = load(tmp_path / job.script.name).parse_args()
            modules = re.findall(r"^envs\.(\w+):", getattr(args, "env_id", ""))
            files = {x: plan.reuse.hash_of(ROOT / "envs" / f"{x}.py") for x in modules}
            yield {"args": json.loads(json.dumps(asdict(args))), "first_files": files}

    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(plan.reuse, "intentions", intentions)
    zips = sorted(RESULTS.glob("*/runs.zip"))
    assert {path.parent.name for path in zips} == set(suites.SUITES) - {"smoke"}
    for path in zips:
        with mock.patch("reproduce.run_study") as study:
            command(f"{path.parent.name} --pack {path}")
        made = study.call_args.args[1]
        assert not made.has_strangers, path
        assert plan.pack.held(path) <= {job.run_dir.name for job in made.jobs}
