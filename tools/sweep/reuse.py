"""What the user's own code does today, so that no run of what it did before is reused."""

import json
import os
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

from sweep.launch import VARIABLES, Job

HERE = Path(__file__).resolve().parent


def python(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-B", *map(str, arguments)]
    variables = os.environ | VARIABLES
    return subprocess.run(command, input="", capture_output=True, encoding="utf-8", env=variables)


def fingerprints(asked: list[tuple[Path, bytes, list[str]]]) -> list[str]:
    """For each script, source and flags. One that does not start has none, and its job says why."""
    with tempfile.TemporaryDirectory() as scratch:
        questions = []
        for number, (script, source, flags) in enumerate(asked):
            Path(scratch, f"{number}.py").write_bytes(source)
            questions.append([str(script.absolute()), f"{scratch}/{number}.py", *flags])
        Path(scratch, "questions").write_text(json.dumps(questions), encoding="utf-8")
        if asked:
            python(HERE / "probe.py", scratch)
        answers = [Path(scratch, f"{number}.json") for number in range(len(asked))]
        return [path.read_text("utf-8") if path.exists() else "" for path in answers]


def is_outdated(job: Job, is_local: bool) -> bool:
    """Whether its agent now scores otherwise. Random steps would miss a reward at a far goal."""
    result = python(HERE.parent / "evaluate.py", job.run_dir, "--episodes", 1)
    if "cannot repeat" not in result.stderr:
        if result.returncode:
            print(f"warning: {job.run_dir} is reused, though tools/evaluate.py cannot play it")
        return False
    is_exact = is_local and job.config["device"] == "cpu" and "(random)" not in str(job.config)
    return is_exact or result.returncode != 0


def retire(job: Job) -> None:
    """The run is kept, with a mark that leaves it out of reports."""
    places = (job.run_dir.parent / "outdated" / f"{job.run_dir.name}-{n}" for n in count(1))
    (job.run_dir / "outdated").touch()
    os.renames(job.run_dir, next(place for place in places if not place.exists()))
