"""From the launcher's options to its jobs: which code each runs, and in which folder."""

import argparse
import hashlib
import itertools
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import recipe
from sweep import pack, reuse
from sweep.entry import Entry
from sweep.grid import combinations
from sweep.launch import Job
from variants.stamp import release_of


class Plan(NamedTuple):
    jobs: list[Job]
    snapshots: dict[Path, bytes]  # the content of each script that the jobs run
    has_strangers: bool  # whether other runs have taken some of their names


class Variant(NamedTuple):
    """The runs that differ only in their seed."""

    name: str
    flags: list[str]
    script: Path  # where the snapshot lies
    source: bytes
    original: Path | None = None


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def folder_name(*parts: str) -> str:
    return "__".join(part for part in parts if part)


def suite_snapshot(script: Path, source: bytes) -> tuple[Path, bytes]:
    """An earlier snapshot of the same release stays, so that one study is made by one script."""
    earlier = script.read_bytes() if script.exists() else source
    releases = {release_of(reuse.text_of(text)) for text in (earlier, source)}
    if earlier == source or len(releases) == 1 and None not in releases:
        return script, earlier
    return script.parent / fingerprint(source) / script.name, source


def suite_variants(args: argparse.Namespace, entry: Entry, original: Path) -> Iterator[Variant]:
    stem = recipe.variant_stem(original.stem, entry.recipe, entry.without)
    source = original.read_bytes()
    if entry.recipe:
        source = recipe.apply(entry.recipe, original, entry.without).encode()
    script, source = suite_snapshot(args.out / "scripts" / f"{stem}.py", source)

    is_reference = bool(args.script)  # then the flags and the grid are for that script alone
    for combination in combinations([] if is_reference else args.grid):
        name = folder_name(stem, entry.label, combination.label)
        if extra := [] if is_reference else [*args.flags, *combination.flags]:
            name += f"-{fingerprint(extra)}"
        yield Variant(name, [*shlex.split(entry.flags), *extra], script, source)


def sweep_variants(args: argparse.Namespace) -> Iterator[Variant]:
    source = args.script.read_bytes()
    script = args.out / "scripts" / fingerprint(source) / args.script.name
    for combination in combinations(args.grid):
        flags = [*args.flags, *combination.flags]
        name = folder_name(args.script.stem, combination.label, fingerprint(source, flags))
        yield Variant(name, flags, script, source, args.script)


def jobs_of(args: argparse.Namespace, variant: Variant) -> list[Job]:
    """One for each seed, in the folder that it takes if no other run is there."""
    text = reuse.text_of(variant.source)
    can_refuse = "resume_edited" in text
    trust = ["--resume-edited"] if args.resume_edited and can_refuse else []
    is_edited = can_refuse and release_of(text) is None
    jobs = []
    for seed in args.seeds:
        flags = [*variant.flags, "--seed", str(seed), *trust]
        run_dir = args.out / f"{variant.name}__{seed}"
        jobs.append(Job(variant.script, flags, run_dir, variant.original, is_edited))
    return jobs


def settle(args: argparse.Namespace, variants: list[Variant], jobs: list[list[Job]]) -> bool:
    """Move each job past the folders of other runs: NAME, NAME-2 and so on. Says if any moved."""
    packed = pack.configs(args.pack) if args.pack else {}

    def occupant(run_dir: Path) -> reuse.Config | None:
        return packed.get(run_dir.name) or reuse.read_config(run_dir)

    asked = [
        (variant, own)
        for variant, own in zip(variants, jobs, strict=True)
        if reuse.is_training_script(variant.source) and any(occupant(job.run_dir) for job in own)
    ]
    intentions = reuse.intentions([own[0] for _, own in asked], [x.source for x, _ in asked])

    has_moved = False
    for (variant, own), intention in zip(asked, intentions, strict=True):
        for job, seed in zip(own, args.seeds, strict=True):
            for number in itertools.count(2):
                config = occupant(job.run_dir)
                if not config or reuse.matches(config, job, variant.source, intention):
                    break
                job.run_dir = args.out / f"{variant.name}-{number}__{seed}"
                has_moved = True
    return has_moved


def make_plan(args: argparse.Namespace, root: Path) -> Plan:
    variants = list(sweep_variants(args)) if args.script else []
    for entry in args.entries:
        for encoder in entry.encoders:
            variants += suite_variants(args, entry, root / f"ppo_{encoder}_{entry.experiment}.py")

    jobs = [jobs_of(args, variant) for variant in variants]
    has_strangers = settle(args, variants, jobs)
    by_seed = [job for same in zip(*jobs, strict=True) for job in same]  # a part is a small study
    return Plan(by_seed, {variant.script: variant.source for variant in variants}, has_strangers)


def write_snapshots(snapshots: dict[Path, bytes]) -> None:
    for path, source in snapshots.items():
        if not path.exists() or path.read_bytes() != source:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_bytes(source)
            partial.replace(path)
