"""Runs the launcher on stand-ins for a training script and for analyze.py, which take no time."""

import shlex
import sys
from pathlib import Path
from unittest import mock

import reproduce
from harness import FORMAT_1, ROOT
from sweep import launch

STAND_IN = (
    f"""
REAL = {str(FORMAT_1)!r}"""
    + """
import hashlib, json, os, pathlib, shutil, sys, time
if "--help" in sys.argv:
    sys.exit()
folder, seed = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--run-dir", "--seed"))
os.makedirs(folder, exist_ok=True)
with open(f"{folder}/starts", "a") as file:
    print(os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), *sys.argv[1:], file=file)
sha256 = hashlib.sha256(pathlib.Path(__file__).read_bytes()).hexdigest()
config = json.loads(pathlib.Path(REAL, "config.json").read_text()) | {"script_sha256": sha256}
config["step"] = 64
config["args"]["seed"] = int(seed)
pathlib.Path(folder, "config.json").write_text(json.dumps(config))
pathlib.Path(folder, "checkpoint.pt").touch()
shutil.copy(f"{REAL}/evals.csv", folder)
if "--hang" in sys.argv:
    time.sleep(300)
if pathlib.Path(f"fail-{seed}").exists():
    exec(pathlib.Path(f"fail-{seed}").read_text())
    sys.exit("it went wrong")
pathlib.Path(folder, "finished").touch()
"""
)

ANALYSIS = """
import pathlib, sys
pathlib.Path("analysed").write_text("\\n".join(sys.argv[1 : sys.argv.index("--out")]))
"""


def launcher(folder, monkeypatch, resumes=False):
    """A function from a command line to its exit status, in a folder that holds mine.py."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(reproduce, "signal", mock.Mock())
    monkeypatch.setattr(launch, "visible_gpus", list)
    monkeypatch.setattr(reproduce, "default_workers", lambda _: 2)
    Path("mine.py").write_text(STAND_IN)
    Path("analyze.py").write_text(ANALYSIS)

    def call(line, root=None):
        line = f"--resume {line}" if resumes else line
        monkeypatch.setattr(reproduce, "ROOT", root or (folder if "--script" in line else ROOT))
        monkeypatch.setattr(sys, "argv", ["reproduce.py", *shlex.split(line)])
        try:
            reproduce.main()
        except SystemExit as stop:
            return stop.code

    return call


def starts():
    """For each seed, a line for each time that its run was started."""
    files = Path("runs/mine").glob("*/starts")
    return {file.parent.name[-1]: file.read_text().splitlines() for file in files}


def finished():
    return sorted(file.parent for file in Path("runs/mine").glob("*/finished"))


def example(heading):
    """The launcher's arguments in the first command under a heading of the manual."""
    text = (ROOT / "docs" / "studies.md").read_text(encoding="utf-8")
    section = text.split(f"\n## {heading}\n")[1]
    return section.split("python tools/reproduce.py ")[1].splitlines()[0]
