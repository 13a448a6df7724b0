"""One line of a suite: a script, its recipes and its flags. Each gets a run for every seed."""

from typing import NamedTuple


class Entry(NamedTuple):
    label: str  # part of its run folders' names
    experiment: str  # domain or task
    flags: str = ""
    recipe: str = ""  # applied to the script first: NAME, or NAME+NAME
    encoders: tuple[str, ...] = ("cnn", "gnn")
    without: tuple[str, ...] = ()  # recipes that a bundle would include
    example: str = ""  # a script's path, in place of that of the encoder
