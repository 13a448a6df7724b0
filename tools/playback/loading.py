"""Find the code and the files that trained a run, and load its agent with them."""

import hashlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


def script_of(folder: Path, config: dict[str, Any], checkpoint: dict[str, Any]) -> Path:
    """The copy that wrote the checkpoint. A run that was resumed with an edit holds several."""
    copies = [folder / config["script"], *sorted(folder.glob("edit_*.py"))]
    code = checkpoint.get("code", config.get("edits") or [config["script_sha256"]])
    texts = {path: path.read_text("utf-8-sig").encode() for path in copies}
    found = [path for path, text in texts.items() if hashlib.sha256(text).hexdigest() in code]
    scripts = [path for path in found if b"def load_agent" in texts[path]]
    if not scripts and "code" not in checkpoint:
        return copies[0]
    require(
        len(scripts) == 1,
        f"no single script in {folder} is known to have written this checkpoint: it was changed "
        "since, or imported by another program. Name the right one with --script",
    )
    return scripts[0]


def hash_of(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def go_to_the_files(folder: Path, config: dict[str, Any]) -> Path:
    """Work where the run did, or here if its files have moved. Gives the script's own folder."""
    here = Path.cwd()
    sys.path.insert(0, str(here))
    files = {Path(path): digest for path, digest in config.get("files", {}).items()}
    if files and all(path.is_dir() or hash_of(path) == old for path, old in files.items()):
        sys.path[:0] = config["import_path"]
        os.chdir(config["working_dir"] if Path(config["working_dir"]).is_dir() else here)
        return Path(config["import_path"][0])

    copies = {} if files else config.get("modules", {})  # earlier releases copied modules
    if any(hash_of(here / name) != digest for name, digest in copies.items()):
        sys.path.insert(0, str(folder))
    sys.path += config.get("import_path", [])
    return here


def import_script(path: Path, home: Path) -> Any:
    """`__file__` is in `home`, for a script that opens data beside itself."""
    sys.dont_write_bytecode = True
    spec: Any = importlib.util.spec_from_file_location("evaluated_script", path)
    require(spec, f"{path} is not a Python file")
    sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
    if b"co_filename" in path.read_bytes():  # or it would take its own text from there
        script.__file__ = str(home / path.name)
    try:
        spec.loader.exec_module(script)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {path.name}: {error}. Start in the folder that holds it")
    return script


def load(folder: Path, name: str, own_script: Path | None) -> tuple[Any, Any, int, dict[str, Any]]:
    """The run's script, its agent, the step of the checkpoint, and config.json."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        checkpoint = torch.load(folder / name, "cpu", weights_only=True)
        path = own_script or script_of(folder, config, checkpoint)
    except Exception as error:
        sys.exit(f"error: {folder} is no whole run folder with {name}: {error}")

    home = go_to_the_files(folder, config)
    script = import_script(path, own_script.parent if own_script else home)
    unchecked = {"check": False} if hasattr(script, "is_own") else {}  # this tool checks
    agent = script.load_agent(folder, name, **unchecked)
    agent.args = script.Args(**script.read_config(folder)["args"])
    if config["device"] == "cuda" and torch.cuda.is_available():
        agent.to("cuda")
    return script, agent, checkpoint["step"], config


def check_files(script: Any, flags: Any, config: dict[str, Any]) -> None:
    """A file that has been read must be as it was when the run last trained, wherever it lies."""
    trained = config.get("files", {})
    names = {Path(path).name for path in trained}
    for path, digest in script.own_files(flags).items() if trained else ():
        require(
            Path(path).name not in names or digest in trained.values(),
            f"{path} has changed since the run trained. Put it back, or pass --no-check",
        )
