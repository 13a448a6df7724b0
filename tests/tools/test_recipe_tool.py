"""tools/recipe.py makes variants, follows the scripts, and loses nothing."""

import shutil
from pathlib import Path

import pytest

import recipe
from harness import ROOT
from variants.stamp import release_of, stamped

SCRIPT = ROOT / "ppo_gnn_task.py"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the tool in a folder with its own copies of one script and one recipe."""
    shutil.copy(SCRIPT, tmp_path)
    shutil.copy(recipe.RECIPES["ewc"], tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recipe, "ROOT", tmp_path)
    monkeypatch.setitem(recipe.RECIPES, "ewc", tmp_path / "ewc.diff")

    def call(*words):
        monkeypatch.setattr("sys.argv", ["recipe.py", *map(str, words)])
        recipe.main()

    return call


def test_make_never_overwrites(command):
    command("make", "ewc", SCRIPT)
    variant = Path("ppo_gnn_task_ewc.py")
    assert "def consolidate" in variant.read_text()

    variant.write_text("edited")
    with pytest.raises(SystemExit, match="exists"):
        command("make", "ewc", SCRIPT)
    assert variant.read_text() == "edited"


def test_make_names_what_is_wrong_and_writes_nothing(command):
    Path("binary.py").write_bytes(b"\xff\xfe")
    causes = {
        ROOT / "ppo_cnn_task.py": "does not fit",
        "missing.py": "No such file.*missing.py",
        "binary.py": "binary.py is not UTF-8",
    }
    for script, cause in causes.items():
        with pytest.raises(SystemExit, match=cause):
            command("make", "attention", script, "--out", "out.py")
    assert not Path("out.py").exists()


def test_a_copy_with_windows_line_ends_fits(tmp_path):
    (tmp_path / "copy.py").write_text(SCRIPT.read_text(), newline="\r\n")
    assert recipe.apply("ewc", tmp_path / "copy.py") == recipe.apply("ewc", SCRIPT)


def test_refresh_follows_a_script_that_has_moved(command):
    def edited(source):
        return stamped(
            source.replace("all tricks of", "every trick of").replace(
                "\nimport csv", "\n\nimport csv"
            )
        )

    expected = edited(recipe.apply("ewc", SCRIPT))
    moved = Path(SCRIPT.name)
    moved.write_text(edited(SCRIPT.read_text()))
    command("refresh", "ewc")
    assert stamped(recipe.apply("ewc", moved)) == expected
    assert "every trick of" in Path("ewc.diff").read_text()

    moved.write_text(moved.read_text().replace("EDIT: a flag", "EDIT: an option"))  # by a change
    with pytest.raises(SystemExit, match="does not fit"):
        command("refresh", "ewc")


def test_refresh_takes_an_edited_variant_and_keeps_the_notes(command):
    notes, _, _ = Path("ewc.diff").read_text().partition("\n--- ")
    source = recipe.apply("ewc", SCRIPT).replace("samples: int = 128", "samples: int = 64")
    Path("mine.py").write_text(source)
    command("refresh", "ewc", "--variant", "mine.py")
    assert recipe.apply("ewc", SCRIPT) == stamped(source, "ewc")
    assert Path("ewc.diff").read_text().startswith(notes)


def test_refresh_refuses_a_file_that_would_destroy_the_recipe(command):
    before = Path("ewc.diff").read_text()
    Path("sibling.py").write_text(recipe.apply("ewc", ROOT / "ppo_cnn_task.py"))
    for variant in SCRIPT, "sibling.py":
        with pytest.raises(SystemExit, match="must be a changed copy of ppo_gnn_task.py"):
            command("refresh", "ewc", "--variant", variant)
    assert Path("ewc.diff").read_text() == before


def test_recipes_combine_in_any_order(command):
    command("make", "replay+ewc", "ppo_gnn_task.py")
    text = Path("ppo_gnn_task_replay_ewc.py").read_text()
    assert "def consolidate" in text and "def cloning_loss" in text
    assert text == recipe.apply("ewc+replay", SCRIPT) and release_of(text) == "ewc+replay"


def test_a_variant_of_an_edited_copy_stays_edited(tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT.read_text() + "# mine\n")
    assert release_of(recipe.apply("ewc", tmp_path / "mine.py")) is None


@pytest.mark.parametrize(
    ("names", "script", "cause"),
    [
        ("ewc+ewc", "ppo_gnn_task", "repeated"),
        ("ewc+nope", "ppo_gnn_task", "'nope'"),
        ("memory+replay", "ppo_gnn_task", "memory does not combine with replay"),
        ("objects+attention", "ppo_gnn_task", "attention and objects both rewrite"),
        ("replay", "ppo_gnn_domain", "replay does not fit"),
    ],
)
def test_what_does_not_combine_is_named(names, script, cause):
    with pytest.raises(SystemExit, match=cause):
        recipe.apply(names, ROOT / f"{script}.py")
