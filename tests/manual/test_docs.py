"""The manual's commands, flags, links and examples are true."""

import argparse
import dataclasses
import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tyro

import analyze
import recipe
from harness import NAMES, ROOT, edited, load, run, tiny
from madeup import domain_run, report, task_run
from samples import random_views
from studies import launcher

PAGES = [
    *sorted(ROOT.glob("*.md")),
    ROOT / "recipes" / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
]
TEXTS = [
    path.read_text(encoding="utf-8").partition("\n--- ")[0]
    for path in [*PAGES, *recipe.RECIPES.values()]
]
COMMANDS = sorted(
    {line for text in TEXTS for line in re.findall(r"(?m)^ *python (\S+\.py[^#\n]*)", text)}
)

OWN_ROOM = "my_envs:MyRoom-v0"  # test_own_ideas.py trains on the real one


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def block(name, language):
    return re.search(rf"```{language}\n(.*?)```", page(name), re.DOTALL)[1]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_no_text_after_a_table_is_rendered_as_its_row(path):
    prose = re.sub(r"(?s)```.*?```", "", path.read_text(encoding="utf-8"))
    assert not re.findall(r"(?m)^\|.*\n([^|\n].*)", prose)


class Parsed(Exception):
    pass


def then_stop(parse):
    def wrapper(*args, **kwargs):
        parse(*args, **kwargs)
        raise Parsed

    return wrapper


@pytest.mark.parametrize("command", COMMANDS)
def test_a_documented_command_is_accepted(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr("sys.argv", shlex.split(command.replace(OWN_ROOM, "MiniGrid-Empty-5x5-v0")))
    name = Path(shlex.split(command)[0].replace("my_idea", "ppo_gnn_task"))
    shutil.copy(ROOT / "examples" / "ppo_stream.py", ".")
    if variant := re.fullmatch(rf"({'|'.join(NAMES)}|ppo_stream)_(\w+)", name.stem):
        parts = re.findall(f"(?:no_)?(?:{'|'.join(sorted(recipe.RECIPES)[::-1])})", variant[2])
        names = "+".join(part for part in parts if part in recipe.RECIPES)
        without = [part.removeprefix("no_") for part in parts if part not in recipe.RECIPES]
        name.write_text(recipe.apply(names, recipe.script_path(f"{variant[1]}.py"), without))
    module = load(name.resolve() if variant else ROOT / name)
    if hasattr(module, "check_args"):
        monkeypatch.setattr(module, "check_args", then_stop(module.check_args))
    elif hasattr(module, "Args"):
        monkeypatch.setattr(tyro, "cli", then_stop(tyro.cli))
    else:
        monkeypatch.setattr(
            argparse.ArgumentParser, "parse_args", then_stop(argparse.ArgumentParser.parse_args)
        )
    with pytest.raises(Parsed):
        module.main()


def test_the_reference_lists_each_flag_with_its_default(script):
    rows = re.findall(r"(?m)^\| `--([\w-]+)`(?: \((\w+)\))? \| (.*?) \|.*\|$", page("reference.md"))
    listed = {
        flag.replace("-", "_"): x
        for flag, who, x in rows
        if who in ("", script.ENCODER, script.EXPERIMENT)
    }
    defaults = dataclasses.asdict(script.Args())
    assert listed.keys() == defaults.keys()
    assert f"{defaults['total_timesteps']:,} ({script.EXPERIMENT})" in listed["total_timesteps"]
    for name, shown in listed.items():
        if isinstance(defaults[name], bool):
            assert shown == ("on" if defaults[name] else "off")
        elif shown.startswith("`"):
            assert shown == f"`{defaults[name]}`"


def test_each_column_and_metric_is_documented(tmp_path):
    domain_run(tmp_path), task_run(tmp_path)
    result = report(tmp_path)
    headers = [",".join(table) for table in (result.scores, result.comparisons, result.paper_tests)]
    for name in [*headers, *result.scores["metric"].str.removeprefix("success_")]:
        assert f"`{name}`" in page("analysis.md")
    script = importlib.import_module(NAMES[0])
    for header in script.LOGS.values():
        assert f"`{header}`" in page("reference.md")


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")
    ):
        file = path.parent / target if target else path
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_example_that_probes_an_encoder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format1", tmp_path / "runs" / "first")
    monkeypatch.chdir(tmp_path)
    exec(block("reference.md", "python"), names := {})
    assert names["codes"].shape == (2, 128) and not names["codes"][0].equal(names["codes"][1])
    assert names["agent"].actor(names["codes"]).equal(names["logits"])


def test_the_edit_of_an_encoder(tmp_path):
    old, new = (line[1:] for line in block("modify.md", "diff").splitlines())
    mine = load(edited("ppo_gnn_task", tmp_path / "my_idea.py", (old, new)))
    agent = mine.Agent(mine.Args())
    assert len(agent.encoder.graph_layers) == 3
    assert agent(random_views(mine, count=2))[0].shape == (2, 7)


def test_the_tutorial_on_a_tiny_budget(tmp_path, monkeypatch):
    commands = "".join(re.findall(r"```bash\n(.*?)```", page("tutorial.md"), re.DOTALL))
    _make, _source, copy, *sweeps, analysis, film = map(shlex.split, commands.splitlines())
    assert "ppo_gnn_domain.py --seed 3\n" in (ROOT / "Makefile").read_text()
    change = [line[1:] for line in block("tutorial.md", "diff").splitlines()]
    edited(Path(copy[1]).stem, tmp_path / copy[2], change)
    shutil.copy(ROOT / copy[1], tmp_path)

    command = launcher(tmp_path, monkeypatch)
    for _, _, *words in sweeps:
        line = shlex.join([*words, *tiny("domain")[2:], "--total-timesteps", "64"])
        assert command(line.replace("--seeds 1-3", "--seeds 1")) == 0
    printed = run(ROOT / analysis[1], *analysis[2:], cwd=tmp_path).out
    for words in (
        "| my_idea vs ppo_gnn_domain | GoToDoor-5x5 | late return |",
        "(True against False)",
    ):
        assert words in printed and words in page("tutorial.md")

    (folder,) = tmp_path.glob(film[2])
    assert run(ROOT / film[1], folder, *film[3:], cwd=tmp_path).out.count("out of time") == 3
    assert len(list(tmp_path.glob("gifs/*.gif"))) == 3


def test_the_notebook_example(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(block("analysis.md", "python"), names := {})
    assert set(names["scores"]["arm"]) == {"ppo_cnn_domain", "ppo_gnn_domain"}


def test_the_readmes_runs_join_the_published_arms(tmp_path):
    """A run with today's default flags, as config.json would hold them."""
    for name in "ppo_cnn_domain", "ppo_gnn_domain":
        flags = dataclasses.asdict(importlib.import_module(name).Args(seed=21))
        domain_run(tmp_path, name, flags.pop("seed"), [[0.5] * 11] * 3, **flags)
    scores = analyze.scores(tmp_path, ROOT / "docs/results/paper/runs.zip", pool="script")
    on_empty = scores.query("env_id == 'MiniGrid-Empty-8x8-v0' and metric == 'late_return'")
    assert on_empty.groupby("arm").size().to_dict() == {"ppo_cnn_domain": 21, "ppo_gnn_domain": 21}


def test_the_table_of_speeds_is_that_of_the_benchmarks_output():
    pattern = r"(?m)^\| .nn \| (\w+ \| \w+) \| \w+ \| (\d+) .*?\| .*?\| ([\d.]+) "
    found = re.findall(pattern, page("results/speed.txt"))
    for row in "empty | none", "door | none", "empty | reuse":
        cells = [f"{speed} ({ratio})" for name, speed, ratio in found if name == row]
        assert len(cells) == 4 and " | ".join(cells) in page("scripts.md")
