"""The limit on the code's size cannot be met by packing lines."""

import shutil

import pytest

import tokens
from harness import ROOT


def test_joining_lines_saves_nothing():
    assert tokens.count("x = 1\ny = f'{x + 1}'\n") == 6
    assert tokens.count("x = 1; y = f'{x + 1}'\n") == 7


@pytest.mark.parametrize("name", tokens.LIMITS)
def test_a_file_that_grows_is_refused(name, tmp_path, monkeypatch):
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    monkeypatch.setattr(tokens, "ROOT", tmp_path)
    tokens.main()
    with open(tmp_path / name, "a") as file:
        file.write("x = 1\n" * 100)
    with pytest.raises(SystemExit, match=name):
        tokens.main()
