"""A zip of slim run folders that grows with a study, so that a lost machine costs little."""

import zipfile
import zlib
from pathlib import Path

import filelock

from sweep.launch import Job


def held(pack: Path) -> set[str]:
    """The folder names of the finished runs in the zip, which need not exist yet."""
    if not pack.exists():
        return set()
    try:
        with zipfile.ZipFile(pack) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            members = [name.partition("/") for name in archive.namelist()]
    except (zipfile.BadZipFile, zlib.error) as error:
        raise RuntimeError(f"{pack} is damaged: {error}") from error
    return {folder for folder, _, file in members if file == "finished"}


def add_finished(pack: Path, jobs: list[Job]) -> None:
    """A run that cannot be added stays in its folder, and stops no other."""
    import analyze

    names = held(pack)
    folders = [job.run_dir for job in jobs if job.finished and job.run_dir.name not in names]
    runs, left_out = analyze.read_runs(folders)
    for path, reason in left_out.items():
        print(f"warning: could not add {path} to {pack}: {reason}", flush=True)
    if not runs:
        return

    pack = pack.resolve()
    pack.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(pack.with_name(f".{pack.name}.lock"))  # sweeps may share the zip
    try:
        with lock:
            analyze.pack([x for x in runs if Path(x.path).name not in held(pack)], pack, add=True)
    except OSError as error:
        print(f"warning: could not add to {pack}: {error}", flush=True)
