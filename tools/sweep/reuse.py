"""Whether a run that exists is the one that is planned. Its code, flags and files say so."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweep.launch import Job
from variants.stamp import release_of

Config = dict[str, Any]

# These flags change neither what a run learns nor its evals.csv.
FREE_FLAGS = """run_dir resume resume_edited cuda torch_deterministic track capture_video
    keep_checkpoints""".split()
# The config.json of earlier runs names no release. These are their scripts, by hash.
EARLIER_RELEASES = json.loads(Path(__file__).with_name("earlier_releases.json").read_bytes())


def text_of(source: bytes) -> str:
    return source.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def hash_of(path: Path) -> str | None:
    """As a script takes it. That of a folder is of the names in it."""
    if path.is_dir():
        return hashlib.sha256(ascii(sorted(os.listdir(path))).encode()).hexdigest()
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def changed_files(config: Config) -> list[str]:
    return [path for path, old in config.get("files", {}).items() if hash_of(Path(path)) != old]


def read_config(run_dir: Path) -> Config | None:
    """None where no run has begun, or the script itself will say what is wrong."""
    try:
        return dict(json.loads((run_dir / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def is_training_script(source: bytes) -> bool:
    """Of any other program we know only the hash of its code and flags in a folder's name."""
    return b"\nclass Run:" in source


def intentions(jobs: list[Job], sources: list[bytes]) -> list[Config]:
    """For each job, the `args` and `first_files` that its script would record now."""
    if not jobs:
        return []
    with tempfile.TemporaryDirectory() as scratch:
        questions = []
        for number, (job, source) in enumerate(zip(jobs, sources, strict=True)):
            script = Path(scratch, str(number), job.script.name)
            script.parent.mkdir()
            script.write_bytes(source)
            trial = replace(job, script=script, run_dir=script.with_name("run"))
            questions.append(trial.runner_command[2:])
        Path(scratch, "questions").write_text(json.dumps(questions), encoding="utf-8")

        command = [sys.executable, "-B", str(Path(__file__).with_name("probe.py"))]
        command += [str(Path(scratch, "questions")), scratch]
        variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=variables)
        answers = [Path(scratch, f"{number}.json") for number in range(len(jobs))]
        found = [
            json.loads(x.read_bytes()) if x.exists() else {"error": "it died"} for x in answers
        ]

    for job, intention in zip(jobs, found, strict=True):
        if "error" in intention:
            raise RuntimeError(f"{job.script.name} does not start: {intention['error']}")
    return found


def has_code(config: Config, source: bytes) -> bool:
    """The same script, or another release of it with the same recipes."""
    sha256 = str(config.get("script_sha256"))
    release = config.get("release") or EARLIER_RELEASES.get(sha256[:8], "edited")
    is_same = sha256 == hashlib.sha256(text_of(source).encode()).hexdigest()
    return (is_same or release == release_of(text_of(source))) and not config.get("edits")


def has_flags(config: Config, wanted: dict[str, Any]) -> bool:
    import analyze

    saved = analyze.BEFORE_THE_FLAG | config.get("args", {})
    saved["precision"] = config.get("precision", saved.get("precision"))  # what `auto` came to
    has_shortcuts = [flags.get("shortcuts") is not False for flags in (saved, wanted)]
    names = wanted.keys() - {*FREE_FLAGS, "shortcuts", "seed", "init_from"}
    if wanted.get("precision") == "auto":  # on some hardware it gives either
        names -= {"precision"}
    return len(set(has_shortcuts)) == 1 and all(saved.get(x) == wanted[x] for x in names)


def has_files(config: Config, first_files: dict[str, str], folder: Path) -> bool:
    """What a run reads at its start may have moved. The rest must still lie where it was read."""
    if "first_files" not in config:  # an earlier script noted only modules, from its own folder
        return all(hash_of(folder / x) == old for x, old in config.get("modules", {}).items())
    is_alike = sorted(config["first_files"].values()) == sorted(first_files.values())
    return is_alike and set(changed_files(config)) <= set(config["first_files"])


def has_source(config: Config, job: Job, seed: int) -> bool:
    """The weights that --init-from names, by their hash, or by their path once they are gone."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--init-from", "--init_from", default="")
    asked = parser.parse_known_args(job.flags)[0].init_from
    folder = os.path.expanduser(asked.replace("{seed}", str(seed)))
    if folder and (sha256 := hash_of(Path(folder, "checkpoint.pt"))):
        return (config.get("source") or {}).get("sha256") == sha256
    return config.get("args", {}).get("init_from", "") == folder


def matches(config: Config, job: Job, source: bytes, intention: Config) -> bool:
    seed = int(job.flags[job.flags.index("--seed") + 1])
    folder = (job.original or job.script).parent
    return (
        config.get("args", {}).get("seed") == seed
        and has_code(config, source)
        and has_flags(config, intention["args"])
        and has_source(config, job, seed)
        and has_files(config, intention["first_files"], folder)
    )
