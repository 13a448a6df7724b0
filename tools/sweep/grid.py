"""Turn `--grid FLAG=A,B` options into each combination's flags, and a name for its folders."""

import argparse
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

MAX_LABEL = 120  # characters; most file systems allow 255 in a name


class Axis(NamedTuple):
    flag: str  # without the leading dashes
    values: list[str]

    def words(self, value: str) -> list[str]:
        """What goes on the command line for one of the values."""
        if {x.lower() for x in self.values} <= {"true", "false"}:
            is_on = value.lower() == "true"
            return [f"--{self.flag}" if is_on else f"--no-{self.flag}"]
        return [f"--{self.flag}", *value.split()]


class Combination(NamedTuple):
    label: str  # for people: two combinations may share one
    flags: list[str]


def parse_axis(text: str) -> Axis:
    flag, _, listed = text.partition("=")
    flag = flag.lstrip("-").replace("_", "-")
    values = [" ".join(value.split()) for value in listed.split(",")]

    if not re.fullmatch(r"\w[\w.-]*", flag) or not all(values):
        raise argparse.ArgumentTypeError(f"{text!r} is not FLAG=A,B, such as gamma=0.9,0.99")
    if len(set(values)) < len(values):
        raise argparse.ArgumentTypeError(f"{text!r} lists a value twice")
    if any(word.startswith("--") for value in values for word in value.split()):
        raise argparse.ArgumentTypeError(f"{text!r} has a flag among its values")
    return Axis(flag, values)


def setting(flag: str) -> str:
    """One name for all spellings: --norm-adv, --no_norm_adv and --norm-adv=x are norm-adv."""
    name = flag.partition("=")[0].replace("_", "-")
    return name.removeprefix("--").removeprefix("no-")


def clash(axes: Sequence[Axis], flags: list[str]) -> str | None:
    """A complaint if a flag would be set twice, as the script would take the last in silence."""
    fixed = [setting(flag) for flag in flags if flag.startswith("--")]
    varied = [setting(axis.flag) for axis in axes]
    for name in ("seed", "run-dir"):
        if name in fixed + varied:
            return f"--{name} is set for each run; use --seeds and --out"
    for name in varied:
        if name == "resume":
            return "--resume is set for each run"
        if name in fixed:
            return f"--{name} is both in --grid and after --; keep one"
        if varied.count(name) > 1:
            return f"--grid names {name} twice; list all its values in one"
    return None


def combinations(axes: Sequence[Axis]) -> list[Combination]:
    """With no axis there is one combination, which sets nothing."""
    axes = sorted(axes)  # the order of the options must not rename the folders
    found = []
    for values in itertools.product(*(axis.values for axis in axes)):
        parts = []
        flags = []
        for axis, value in zip(axes, values, strict=True):
            parts.append(f"{axis.flag}={value}")
            flags += axis.words(value)
        label = "_".join(parts).replace(" ", "+")
        label = re.sub(r"[^\w.=+-]", "-", label, flags=re.ASCII)
        found.append(Combination(label[:MAX_LABEL], flags))
    return found
