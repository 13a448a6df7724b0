"""tools/recipe.py makes variants, follows the scripts, and loses nothing."""

import ast
import shutil
from pathlib import Path

import pytest

import recipe
from harness import ROOT, assert_refused, load, resume, train
from variants.stamp import stamped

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
            source.replace("for --capture-video", "for films").replace(
                "\nimport csv", "\n\nimport csv"
            )
        )

    expected = edited(recipe.apply("ewc", SCRIPT))
    moved = Path(SCRIPT.name)
    moved.write_text(edited(SCRIPT.read_text()))
    command("refresh", "ewc")
    assert stamped(recipe.apply("ewc", moved)) == expected

    gone = moved.read_text().replace("EDIT: an extra loss", "").replace("loss, stats\n", "0\n")
    moved.write_text(gone)
    with pytest.raises(SystemExit, match="does not fit"):
        command("refresh", "ewc")


def test_refresh_takes_an_edited_variant_and_keeps_the_notes(command):
    notes, _, _ = Path("ewc.diff").read_text().partition("\n--- ")
    source = recipe.apply("ewc", SCRIPT).replace("min=1e-30", "min=1e-20")
    Path("mine.py").write_text(source)
    command("refresh", "ewc", "--variant", "mine.py")
    assert stamped(recipe.apply("ewc", SCRIPT)) == stamped(source)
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
    assert text == recipe.apply("ewc+replay", SCRIPT) == stamped(text)


def test_a_diff_that_has_only_moved_stays_as_it_is(command):
    before = Path("ewc.diff").read_text()
    Path(SCRIPT.name).write_text(stamped(SCRIPT.read_text().replace("--seed 3", "--seed 3\n")))
    command("refresh", "ewc")
    assert Path("ewc.diff").read_text() == before


def test_a_run_neither_opens_nor_resumes_in_a_recipe_with_other_arithmetic(
    make, tmp_path, monkeypatch
):
    train(make("cells", "ppo_gnn_task"), tmp_path / "run")
    changed = recipe.RECIPES["cells"].read_text().replace("* args.positions", "* 2")
    monkeypatch.setitem(recipe.RECIPES, "cells", tmp_path / "cells.diff")
    recipe.RECIPES["cells"].write_text(changed)

    variant = make("cells", "ppo_gnn_task")
    assert not variant.IS_EDITED
    assert_refused(resume(variant, tmp_path / "run", "--total-timesteps", 256), "--resume-edited")
    with pytest.raises(SystemExit, match="other code trained"):
        variant.load_agent(tmp_path / "run")


def test_a_released_run_opens_in_todays_variant_of_its_recipe(make, monkeypatch):
    folder = ROOT / "tests" / "fixtures" / "format1_modules"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    assert make("objects", "ppo_gnn_task").load_agent(folder).args.max_nodes == 12


def test_a_bundle_is_its_recipes_and_combines_like_one(command, make):
    command("make", "solver+replay", SCRIPT, "--without", "idle_mask")
    variant = load(Path("ppo_gnn_task_solver_replay_no_idle_mask.py").resolve())
    assert variant.Wins and variant.cloning_loss and not hasattr(variant, "IdleMask")
    assert not variant.IS_EDITED and variant.Args.learning_rate == 1e-3
    for words in "self_imitation: do again", "Oh et al. 2018", "replay: keep doing", "Rolnick":
        assert words in " ".join(Path(variant.__file__).read_text().split())
    assert "recipe.py" not in variant.__doc__ and "Includes" not in variant.__doc__
    with pytest.raises(SystemExit, match="--without ewc is not among"):
        command("make", "solver", SCRIPT, "--without", "ewc")


def test_the_five_defaults_stand_in_one_recipe_which_can_be_left_out(make, tmp_path):
    holders = [name for name, x in recipe.RECIPES.items() if "+    norm_adv" in x.read_text()]
    assert holders == ["minatar", "rare_rewards"]
    assert make("count_bonus", "ppo_gnn_task").Args.ent_coef == 0.02
    (tmp_path / "bare.py").write_text(recipe.apply("count_bonus", SCRIPT, ["rare_rewards"]))
    assert (
        vars(load(SCRIPT).Args(exp_name="bare")).items()
        < vars(load(tmp_path / "bare.py").Args()).items()
    )


def test_refresh_leaves_out_what_a_recipe_includes(command, monkeypatch):
    shutil.copy(ROOT / "ppo_gnn_domain.py", ".")
    monkeypatch.setitem(recipe.RECIPES, "text", Path(shutil.copy(recipe.RECIPES["text"], ".")))
    before = Path("text.diff").read_text()
    command("make", "text", "ppo_gnn_domain.py", "--out", "mine.py")
    with pytest.raises(SystemExit, match="--without rare_rewards"):
        command("refresh", "text", "--variant", "mine.py")
    command("make", "text", "ppo_gnn_domain.py", "--out", "bare.py", "--without", "rare_rewards")
    command("refresh", "text", "--variant", "bare.py")
    assert Path("text.diff").read_text() == before


def test_notes_stay_text_in_the_docstring(command):
    notes = 'It has """ and \\N in it.\n\n'
    Path("ewc.diff").write_text(notes + Path("ewc.diff").read_text())
    assert notes.strip() in ast.get_docstring(ast.parse(recipe.apply("ewc", SCRIPT)))


def test_a_variant_of_an_edited_copy_stays_edited(tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT.read_text() + "# mine\n")
    variant = recipe.apply("ewc", tmp_path / "mine.py")
    assert variant != stamped(variant)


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


@pytest.mark.parametrize(
    ("names", "base", "without", "has_map"),
    [
        ("solver", "ppo_gnn_task", [], True),
        ("solver", "ppo_gnn_task", ["map"], False),
        ("solver", "ppo_gnn_domain", [], False),
        ("solver+objects", "ppo_gnn_task", ["projections"], False),
        ("solver+stream", "ppo_gnn_task", ["text"], False),
        ("solver+stream+map", "ppo_gnn_task", [], True),
    ],
)
def test_the_solver_has_its_map_where_that_fits(names, base, without, has_map):
    assert ("class Mapper" in recipe.apply(names, ROOT / f"{base}.py", without)) == has_map


def test_a_recipe_that_builds_on_another_goes_with_it():
    assert ".wins" not in recipe.apply("solver", ROOT / "ppo_gnn_task.py", ["self_imitation"])
    with pytest.raises(SystemExit, match="needs a script with class Wins"):
        recipe.apply("forget_wins", ROOT / "ppo_gnn_task.py")
