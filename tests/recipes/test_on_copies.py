"""A recipe fits the examples, and any copy that still has its marks."""

import re
import shlex
from dataclasses import asdict
from pathlib import Path

import pytest
import tyro

import recipe
from harness import ROOT, SHORT_STREAM, assert_same_run, config, load, train
from sweep import tiers
from variants.notes import recipes_in

STREAM = ROOT / "examples" / "ppo_stream.py"
CONTINUAL = "ewc l2 replay reservoir sure_rehearsal shrink_perturb reset task_id packnet joint"
ROOMS = ["MiniGrid-Empty-Random-5x5-v0@max_steps=9", "MiniGrid-Empty-Random-6x6-v0@max_steps=9"]


def with_own_lines(source):
    """A line above and below each mark, a function before each definition, and a new argument."""
    source = re.sub(r"(?m)^( *)# EDIT: .*\n", r"\1# above\n\g<0>\1# below\n", source)
    source = source.replace("\n\n\nclass ", "\n\n\nMINE = 1\n\n\nclass ")
    source = source.replace("\n\n\ndef ", "\n\n\nMINE = 2\n\n\ndef ")
    return source.replace("def make_env(args: Args,", "def make_env(args: Args, /,")


def code_of(text):
    """What is left without those lines."""
    lines = [line for line in text.splitlines() if line]
    own = r" *# (above|below)|MINE|CHECKSUM|def make_env"
    return [line for line in lines if not re.match(own, line)]


@pytest.mark.parametrize("name", recipe.RECIPES)
def test_a_recipe_fits_a_copy_with_lines_at_every_mark(tmp_path, name):
    names = {"forget_wins": "self_imitation"}.get(name, name)
    base = ROOT / re.search(r"(?m)^--- (.*)", recipe.RECIPES[name].read_text())[1]
    (tmp_path / "mine.py").write_text(with_own_lines(base.read_text()))
    assert code_of(recipe.apply(names, tmp_path / "mine.py")) == code_of(recipe.apply(names, base))


@pytest.mark.parametrize("example", ["ppo_stream.py", "ppo_solver.py"])
@pytest.mark.parametrize("name", CONTINUAL.split())
def test_a_method_fits_the_examples_and_their_copies(tmp_path, example, name):
    path = ROOT / "examples" / example
    (tmp_path / "mine.py").write_text(with_own_lines(path.read_text()))
    variant = recipe.apply(name, path)
    assert sorted(code_of(recipe.apply(name, tmp_path / "mine.py"))) == sorted(code_of(variant))
    assert name in recipes_in(variant)


@pytest.mark.parametrize("name", ["ewc", "packnet", "reservoir", "sure_rehearsal", "joint"])
def test_a_method_on_the_streams_example_is_its_published_row(tmp_path, name):
    arm = tiers.STREAM_ARMS[name]
    row, made = tmp_path / "row_task.py", tmp_path / "made_task.py"
    row.write_text(recipe.apply(arm.recipes, ROOT / "ppo_gnn_task.py", arm.without))
    made.write_text(recipe.apply(name, STREAM))
    tuned = tyro.cli(load(row).Args, args=[*shlex.split(arm.flags), "--exp-name", "x"])
    assert asdict(tuned) == asdict(load(made).Args(exp_name="x"))

    flags = [*SHORT_STREAM, "--env-ids", *ROOMS, "--total-timesteps", 256, "--eval-episodes", 1]
    for path in row, made:
        train(path, tmp_path / path.stem, *flags)
    assert_same_run(tmp_path / row.stem, tmp_path / made.stem)
    assert sorted(config(tmp_path / row.stem)["told"]) == sorted(
        config(tmp_path / made.stem)["told"]
    )
    assert not config(tmp_path / made.stem)["edited"]


@pytest.mark.parametrize(
    ("names", "script", "without", "note"),
    [
        ("solver+objects", "ppo_gnn_task.py", ["projections"], "map does not combine with objects"),
        ("solver+stream", "ppo_gnn_task.py", [], "left out map: stream goes without it"),
        ("solver", "ppo_gnn_domain.py", [], 'it needs a script with EXPERIMENT = "task"'),
        ("sure_rehearsal", STREAM, [], "left out forget_wins"),
    ],
)
def test_what_is_left_out_is_named(tmp_path, capsys, names, script, without, note):
    recipe.make(names, ROOT / script, tmp_path / "out.py", without)
    assert note in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "old", "new", "cause"),
    [
        ("objects", "", "", "objects and projections both rewrite"),
        ("memory", "", "", "memory does not combine with self_imitation"),
        ("count_bonus", "", "", "has those recipes already"),
        (
            "ewc",
            "    looks: int",
            "    ewc_coef: int = 1\n    looks: int",
            "`ewc_coef`, and so has ewc",
        ),
        ("l2", "def gae(", "class Anchor: ...\ndef gae(", "`Anchor`, and so has l2"),
        (
            "joint",
            "    envs = [make_train",
            "    envs = 1 * [make_train",
            "joint does not fit.*`envs =",
        ),
        ("ewc", "def gae(", "def gae((", "mine.py"),
    ],
)
def test_a_real_clash_names_both_sides(tmp_path, names, old, new, cause):
    Path(tmp_path, "mine.py").write_text(STREAM.read_text().replace(old, new))
    with pytest.raises(SystemExit, match=cause):
        recipe.apply(names, tmp_path / "mine.py")


def test_recipes_one_after_the_other_set_the_defaults_that_they_set_together(tmp_path):
    first, second = tmp_path / "first.py", tmp_path / "second.py"
    first.write_text(recipe.apply("count_bonus", ROOT / "ppo_gnn_task.py"))
    second.write_text(recipe.apply("solver", first))
    first.write_text(recipe.apply("solver", ROOT / "ppo_gnn_task.py"))
    assert load(second).Args(exp_name="x").__dict__ == load(first).Args(exp_name="x").__dict__
