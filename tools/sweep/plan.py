"""From the launcher's options to its jobs: which code each runs, and in which folder."""

import argparse
import hashlib
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import recipe
from sweep.entry import Entry
from sweep.grid import combinations
from sweep.launch import Job


class Plan(NamedTuple):
    jobs: list[Job]
    snapshots: dict[Path, bytes]  # the content of each script that the jobs run
    own: list[Job]  # those in which the user's code takes part, and may have changed unseen


class Variant(NamedTuple):
    """The runs that differ only in their seed."""

    name: str
    flags: list[str]
    file_name: str
    source: bytes
    original: Path | None = None

    @property
    def is_own(self) -> bool:
        """Whether it has the user's script, or an environment from a module."""
        names = ["--env-id", "--env-ids", "--eval-env-ids"]
        return self.original is not None or any(":" in x for x in values_of(names, self.flags))


def values_of(names: list[str], flags: list[str]) -> list[str]:
    """What a script's command line gives to these flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    spellings = {*names, *("--" + name[2:].replace("-", "_") for name in names)}
    parser.add_argument(*spellings, dest="values", nargs="*", action="extend", default=[])
    return parser.parse_known_args(flags)[0].values


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def folder_name(*parts: str) -> str:
    return "__".join(part for part in parts if part)


def suite_variants(args: argparse.Namespace, entry: Entry, original: Path) -> Iterator[Variant]:
    stem = recipe.variant_stem(original.stem, entry.recipe, entry.without)
    source = original.read_bytes()
    if entry.recipe:
        source = recipe.apply(entry.recipe, original, entry.without).encode()

    is_reference = bool(args.script)  # then the flags and the grid are for that script alone
    for combination in combinations([] if is_reference else args.grid):
        name = folder_name(stem, entry.label, combination.label)
        extra = [] if is_reference else [*args.flags, *combination.flags]
        yield Variant(name, [*shlex.split(entry.flags), *extra], f"{stem}.py", source)


def sweep_variants(args: argparse.Namespace) -> Iterator[Variant]:
    source = args.script.read_bytes()
    for combination in combinations(args.grid):
        name = folder_name(args.script.stem, combination.label)
        flags = [*args.flags, *combination.flags]
        yield Variant(name, flags, args.script.name, source, args.script)


def first_weights(flags: list[str], seed: int) -> list[str]:
    """A hash of the checkpoint that --init-from names, if it names one."""
    folder = "".join(values_of(["--init-from"], flags)[-1:]).replace("{seed}", str(seed))
    path = Path(os.path.expanduser(folder), "checkpoint.pt")
    return [hashlib.sha256(path.read_bytes()).hexdigest()] if folder and path.exists() else []


def jobs_of(args: argparse.Namespace, variant: Variant) -> Iterator[Job]:
    """One for each seed, in a folder that is named by its script, its flags and its weights."""
    script = args.out / "scripts" / digest(variant.source) / variant.file_name
    for seed in args.seeds:
        mark = digest(variant.source, variant.flags, *first_weights(variant.flags, seed))
        run_dir = args.out / f"{variant.name}__{mark}__{seed}"
        flags = [*variant.flags, "--seed", str(seed)]
        yield Job(script, flags, run_dir, variant.original, is_trusted=args.resume_edited)


def make_plan(args: argparse.Namespace, root: Path) -> Plan:
    variants = list(sweep_variants(args)) if args.script else []
    for entry in args.entries:
        for encoder in entry.encoders:
            script = entry.example or f"ppo_{encoder}_{entry.experiment}.py"
            variants += suite_variants(args, entry, root / script)

    arms = [list(jobs_of(args, variant)) for variant in variants]
    by_seed = [job for same in zip(*arms, strict=True) for job in same]  # a part is a small study
    pairs = list(zip(variants, arms, strict=True))
    snapshots = {jobs[0].script: variant.source for variant, jobs in pairs}
    return Plan(by_seed, snapshots, [job for x, jobs in pairs if x.is_own for job in jobs])


def write_snapshots(snapshots: dict[Path, bytes]) -> None:
    for path, source in snapshots.items():
        if not path.exists() or path.read_bytes() != source:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_bytes(source)
            partial.replace(path)
