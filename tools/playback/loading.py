"""Find the code and the files that trained a run, and load its agent with them."""

import hashlib
import importlib.util
import json
import os
import re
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
    scripts = [path for path, text in texts.items() if hashlib.sha256(text).hexdigest() in code]
    if not scripts and "code" not in checkpoint:
        return copies[0]
    require(
        len(scripts) == 1,
        f"no single script in {folder} is known to have written this checkpoint: it was changed "
        "since, or imported by another program. Name the right one with --script",
    )
    return scripts[0]


def go_home(folder: Path, config: dict[str, Any]) -> Path:
    """Work where the run did, if its code still lies there. Gives the script's own folder."""
    here = str(Path.cwd())
    start = Path(config.get("working_dir") or str(folder).removesuffix(config["args"]["run_dir"]))
    modules = re.findall(r"'(\w+)[\w.]*:\w", str(config["args"]))
    found = [path for name in [*modules, config["script"]] for path in start.glob(f"{name}*")]
    if found and start != folder:
        os.chdir(start)
    program = Path(config.get("program", ".")).absolute()
    places = config.get("import_path", [str(program.parent if program.is_file() else here)])
    copies = [str(folder)] * ("modules" in config and "files" not in config)  # kept in the folder
    sys.path[:0] = [*copies, *places, str(Path.cwd()), here]
    return Path(places[0])


def import_script(path: Path, home: Path | None) -> Any:
    """`__file__` is in `home`, for a script that opens data beside itself."""
    sys.dont_write_bytecode = True
    spec: Any = importlib.util.spec_from_file_location("evaluated_script", path)
    require(spec, f"{path} is not a Python file")
    sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
    if home and (home / path.name).exists():
        script.__file__ = str(home / path.name)
    try:
        spec.loader.exec_module(script)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {path.name}: {error}. Start in the folder that holds it")
    return script


def load(folder: Path, name: str, own_script: Path | None, check: bool) -> tuple[Any, Any, int]:
    """The run's script, its agent, and the step of the checkpoint."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        checkpoint = torch.load(folder / name, "cpu", weights_only=True)
        path = own_script or script_of(folder, config, checkpoint)
    except Exception as error:
        sys.exit(f"error: {folder} is no whole run folder with {name}: {error}")

    home = go_home(folder, config)
    knows_home = config.keys() & {"program", "import_path"} and not own_script
    script = import_script(path, home if knows_home else None)
    require(hasattr(script, "load_agent"), f"{path} is no training script. Name one with --script")
    options = {"check": check and "outputs" in checkpoint} if "code" in checkpoint else {}
    agent = script.load_agent(folder, name, **options)
    if not hasattr(agent, "args"):  # the first release's has none
        agent.args = script.Args(**script.read_config(folder)["args"])
    if config["device"] == "cuda" and torch.cuda.is_available():
        agent.to("cuda")
    if check and "fingerprint" in config and not config.get("edits"):
        now = script.fingerprint(agent.args)
        for task in now.keys() & config["fingerprint"].keys() - {"modules"}:
            is_same = now[task] == config["fingerprint"][task]
            require(is_same, f"{task} has changed since the run. Put it back, or pass --no-check")
    return script, agent, checkpoint["step"]
