import shutil

import pytest

import sync
from harness import ROOT
from variants.stamp import stamped


@pytest.fixture
def copies(tmp_path):
    for name in sync.SCRIPTS:
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "examples").mkdir()
    shutil.copy(ROOT / sync.HIERARCHICAL, tmp_path / "examples")
    return tmp_path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_the_four_scripts_are_in_step():
    assert sync.drift(ROOT) == ""


@pytest.mark.parametrize(
    ("line", "siblings"),
    [
        ("def gae(", ["cnn_domain", "cnn_task", "gnn_domain"]),
        ("class Encoder(", ["gnn_domain"]),
        ("def schedule(", ["cnn_task"]),
    ],
)
def test_an_edit_goes_to_the_siblings_that_share_it(copies, line, siblings):
    edit(copies / "ppo_gnn_task.py", line, f"# a thought\n{line}")
    assert ("# a thought\n" in sync.drift(copies).replace(" # a thought", "")) == bool(siblings)
    sync.sync(copies / "ppo_gnn_task.py")
    assert sync.drift(copies) == ""
    for name in sync.SCRIPTS:
        text = (copies / name).read_text()
        assert ("# a thought" in text) == (name[4:-3] in [*siblings, "gnn_task"])
        assert stamped(text.replace("# a thought\n", "")) == (ROOT / name).read_text()
        assert stamped(text) == text


def test_check_prints_the_drift_and_fails(copies, monkeypatch):
    edit(copies / "ppo_cnn_task.py", "class Args:\n", "class Args:\n    stray: int = 1\n")
    monkeypatch.setattr(sync, "ROOT", copies)
    monkeypatch.setattr("sys.argv", ["sync.py", "--check"])
    with pytest.raises(SystemExit, match="stray: int = 1"):
        sync.main()


def test_a_lost_marker_changes_no_file(copies):
    edit(copies / "ppo_cnn_task.py", "\n# <<< encoder\n", "\n")
    edit(copies / "ppo_gnn_task.py", "def gae(", "def advantages(")
    with pytest.raises(SystemExit, match="ppo_cnn_task.py has a block marker"):
        sync.sync(copies / "ppo_gnn_task.py")
    assert (copies / "ppo_cnn_domain.py").read_text() == (ROOT / "ppo_cnn_domain.py").read_text()
