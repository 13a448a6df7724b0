"""Runs the launcher on stand-ins for a training script and for analyze.py, which take no time."""

import shlex
import sys
from pathlib import Path
from unittest import mock

import launch
import reproduce
from harness import ROOT

STAND_IN = """
import hashlib, json, os, pathlib, sys, time
folder, seed = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--run-dir", "--seed"))
os.makedirs(folder, exist_ok=True)
with open(f"{folder}/starts", "a") as file:
    print(os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), *sys.argv[1:], file=file)
sha256 = hashlib.sha256(pathlib.Path(__file__).read_bytes()).hexdigest()
pathlib.Path(folder, "config.json").write_text(json.dumps({"script_sha256": sha256}))
if "--hang" in sys.argv:
    time.sleep(300)
if pathlib.Path(f"fail-{seed}").exists():
    exec(pathlib.Path(f"fail-{seed}").read_text())
    sys.exit("it went wrong")
pathlib.Path(folder, "finished").touch()
"""

ANALYSIS = """
import pathlib, sys, zipfile
paths = [pathlib.Path(word) for word in sys.argv[1 : sys.argv.index("--out")]]
if "--pack" not in sys.argv:
    pathlib.Path("analysed").write_text("\\n".join(map(str, paths)))
    sys.exit()
with zipfile.ZipFile(sys.argv[sys.argv.index("--pack") + 1], "w") as archive:
    for path in paths:
        for name in "config.json", "finished":
            archive.write(path / name, f"{path.name}/{name}")
"""


def launcher(folder, monkeypatch):
    """A function from a command line to its exit status, in a folder that holds mine.py."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(reproduce, "signal", mock.Mock())
    monkeypatch.setattr(launch, "visible_gpus", list)
    Path("mine.py").write_text(STAND_IN)
    Path("analyze.py").write_text(ANALYSIS)

    def call(line, root=None):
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
