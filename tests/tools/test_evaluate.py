"""tools/evaluate.py, on folders of today's scripts and of released ones."""

import shutil
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageSequence

import evaluate as tool
from harness import FORMAT_1, ROOT, assert_refused, contents, edited, resume, run, table, train
from playback import episodes, film

EMPTY = ["--env-id", "MiniGrid-Empty-5x5-v0", "--eval-episodes", 8, "--learning-rate", 0.003]


@pytest.fixture
def evaluate(tmp_path):
    def call(folder, *flags):
        (tmp_path / "out.csv").unlink(missing_ok=True)
        result = run(ROOT / "tools" / "evaluate.py", folder, "--out", tmp_path / "out.csv", *flags)
        assert result.code == 0, result.err
        return table(tmp_path, "out")

    return call


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Long episodes tell policies apart."""
    path = tmp_path_factory.mktemp("evaluated")
    train(ROOT / "ppo_gnn_domain.py", path, *EMPTY, "--keep-checkpoints")
    return path


def logged(folder, step=None):
    tables = [pd.read_csv(path) for path in sorted(folder.glob("[eh][ve]*.csv"))]
    rows = pd.concat(table for table in tables if len(table))
    step = rows["step"].max() if step is None else step
    return rows[rows["step"] == step].reset_index(drop=True)


def test_it_repeats_any_logged_evaluation_and_leaves_the_folder_alone(evaluate, folder):
    before = contents(folder)
    assert evaluate(folder).equals(logged(folder))
    assert evaluate(folder, "--checkpoint", "checkpoints/64.pt").equals(logged(folder, 64))
    assert not logged(folder)["return"].equals(logged(folder, 64)["return"])
    assert contents(folder) == before


def test_each_kind_of_script(evaluate, finished_run):
    assert evaluate(finished_run).equals(logged(finished_run))


@pytest.mark.parametrize("name", ["format1", "format1_optional"])
def test_a_released_folder(evaluate, name):
    pd.testing.assert_frame_equal(
        evaluate(FORMAT_1.with_name(name)), logged(FORMAT_1.with_name(name))
    )


def test_another_look_and_another_room(evaluate, folder, tmp_path):
    many = ["--episodes", 16, "--checkpoint", "checkpoints/0.pt"]  # later its units saturate
    usual = evaluate(folder, *many)
    same = evaluate(folder, *many, "--relabel", "key:ball")  # Empty has no key
    assert same["return"][0] == same["return"][1] != usual["return"][1]

    rows = evaluate(folder, "--env-ids", "MiniGrid-GoToDoor-5x5-v0", "--video", tmp_path / "gifs")
    assert set(rows["env_id"]) == {"MiniGrid-GoToDoor-5x5-v0"}
    assert [Image.open(path).size for path in tmp_path.glob("gifs/*.gif")] == [(768, 288)] * 3


def test_a_greedy_agent_does_the_same_in_each_episode_of_one_layout(evaluate, folder):
    one, many = (evaluate(folder, "--greedy", "--episodes", n).iloc[0] for n in (1, 16))
    assert many["return"] == pytest.approx(one["return"]) and many["success"] in (0, 1)
    assert 0 < evaluate(folder, "--episodes", 16)["success"][0] < 1


def test_greedy_takes_the_likeliest_action():
    logits, values = tool.only_the_likeliest(None, None, (torch.tensor([[0.1, 0.3, -2]]), 7))
    assert logits.softmax(1).tolist() == [[0, 1, 0]] and values == 7


def test_each_episode_gets_a_row_and_the_worst_a_film(evaluate, folder, tmp_path):
    room = ["--env-ids", "MiniGrid-GoToObject-6x6-N2-v0", "--each", tmp_path / "each.csv"]
    means = evaluate(folder, *room, "--video", tmp_path / "gifs", "--worst", 2)
    each = table(tmp_path, "each")
    by_look = each.groupby("domain", sort=False)[["return", "success"]].mean()
    assert by_look.to_numpy() == pytest.approx(means[["return", "success"]].to_numpy())

    assert each["mission"].str.startswith("go to the ").all()
    assert each["ending"].eq("won").equals(each["success"] == 1) and "lost" in set(each["ending"])

    worst = each.query("domain == 'original'").sort_values("return", kind="stable")[:2]
    films = {int(x.stem.split("_")[-1]): x for x in tmp_path.glob("gifs/*_original_*.gif")}
    frames = {episode: Image.open(path).n_frames - 1 for episode, path in films.items()}
    assert frames == dict(zip(worst["episode"], worst["length"], strict=True))

    (tmp_path / "each.csv").unlink()
    evaluate(folder, *room, "--seeds", each["seed"][0], 5)
    again = table(tmp_path, "each")
    assert again.iloc[0].equals(each.iloc[0]) and again["seed"][1] == 5


@torch.no_grad()
def test_a_film_has_the_agents_own_policy_value_and_graph(make, tmp_path):
    variant = make("objects", "ppo_gnn_task")
    agent = variant.Agent(variant.Args())
    condition = ("MiniGrid-GoToObject-6x6-N2-v0", "original")
    _, outcome = episodes.play(variant, agent, condition, [3, 4], filmed=[1])
    *moments, last = outcome.moments
    logits, values = agent(np.array([moment.view for moment in moments]))
    assert np.array([x.policy for x in moments]) == pytest.approx(logits.softmax(1), abs=1e-5)
    assert [x.value for x in moments] == pytest.approx(values.tolist(), abs=1e-5)
    assert last.policy is None and len(moments) == outcome.length

    graph = film.graph_of(variant, agent, last.view)
    assert graph.cells[0] == [(3, 6)] and sum(map(len, graph.cells)) == 49
    assert all(len({tuple(last.view[cell]) for cell in cells}) == 1 for cells in graph.cells)
    assert len(graph.edges) == 8 and graph.edges[0][0] > graph.edges[-1][0] > 0
    film.save(film.frames([last], "won", [graph]), tmp_path / "graph.gif")
    assert (
        (np.array(Image.open(tmp_path / "graph.gif").convert("RGB")) == (0, 255, 255)).all(2).any()
    )


def test_the_code_that_wrote_the_checkpoint_is_the_code_that_runs(evaluate, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    upside_down = ("= self.actor(hidden)", "= -9 * self.actor(hidden)")
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py", upside_down)
    assert resume(mine, copy, "--resume-edited", "--total-timesteps", 256).code == 0
    assert evaluate(copy).equals(logged(copy))
    assert evaluate(copy, "--checkpoint", "checkpoints/64.pt").equals(logged(copy, 64))


def test_a_policy_that_depends_on_a_plain_attribute_is_not_played_in_silence(tmp_path):
    """With the attribute it wins on Empty by chance, and without it never."""
    lost = "= self.actor(hidden) + 99 * torch.eye(7)[0] * (not hasattr(self, 'task'))"
    edits = [
        ("= self.actor(hidden)", lost),
        ("    run = Run(", "    agent.task = 1\n    run = Run("),
    ]
    train(edited("ppo_gnn_domain", tmp_path / "mine.py", *edits), tmp_path / "run", *EMPTY)
    line = [ROOT / "tools" / "evaluate.py", tmp_path / "run", "--out", tmp_path / "out.csv"]
    assert_refused(run(*line, "--episodes", 3), "state is not in buffers")
    assert not (tmp_path / "out.csv").exists()
    assert run(*line, "--no-check").code == 0


def test_an_input_that_the_agent_cannot_take_gets_one_line(tmp_path):
    train(ROOT / "ppo_cnn_task.py", tmp_path / "run", "--features", "onehot")
    text = "import gymnasium, minigrid\nminigrid.core.constants.STATE_TO_IDX['ajar'] = 3\n"
    text += "gymnasium.register('Ajar-v0', 'minigrid.envs:EmptyEnv')"
    (tmp_path / "ajar.py").write_text(text)
    result = run(ROOT / "tools" / "evaluate.py", "run", "--env-ids", "ajar:Ajar-v0", cwd=tmp_path)
    assert_refused(result, "cannot take ajar:Ajar-v0")
    assert len(result.err.splitlines()) == 1


def test_an_agent_with_a_memory(evaluate, make, tmp_path):
    train(make("memory", "ppo_gnn_domain"), tmp_path / "run", *EMPTY)
    assert evaluate(tmp_path / "run").equals(logged(tmp_path / "run"))
    assert evaluate(tmp_path / "run", "--greedy")["success"][0] in (0, 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--checkpoint checkpoints/7.pt", "checkpoints/7.pt"),
        ("--env-ids Nowhere-v0", "Nowhere"),
        ("--env-ids MiniGrid-Dynamic-Obstacles-5x5-v0", "lacks the run's actions"),
        ("--env-ids MiniGrid-Empty-8x8-v0@size=1", "@size=1"),
        ("--env-ids MiniGrid-Empty-8x8-v0@size=five", "@size=five"),
        ("--relabel wall:tree", "--relabel"),
        ("--episodes 0", "--episodes"),
        ("--out evals.csv", "never overwritten"),
        ("--each evals.csv", "never overwritten"),
        ("--worst 2", "need --video"),
        ("--video gifs --film 8", "--film needs 0 to 7"),
        ("--video gifs --graph", "objects or relations"),
    ],
)
def test_bad_input(folder, flags, cause):
    before = contents(folder)
    assert_refused(run(ROOT / "tools" / "evaluate.py", ".", *flags.split(), cwd=folder), cause)
    assert contents(folder) == before


def test_the_shares_of_the_three_endings_are_printed(folder):
    room = "MiniGrid-Empty-8x8-v0@max_steps=3"
    result = run(ROOT / "tools" / "evaluate.py", folder, "--env-ids", room)
    assert result.out.count("won 0%, lost 0%, out of time 100%") == 3


def test_a_film_holds_one_frame_at_a_time(tmp_path):
    alive = weakref.WeakValueDictionary()

    def pictures():
        for number in range(20):
            assert len(alive) <= 2
            alive[number] = picture = Image.new("RGB", (30, 20), "white")
            picture.putpixel((number, 5), (255, 0, 0))
            yield picture

    film.save(pictures(), tmp_path / "x.gif")
    frames = ImageSequence.Iterator(Image.open(tmp_path / "x.gif"))
    reds = [np.argwhere(np.array(x.convert("RGB"))[..., 1] == 0).tolist() for x in frames]
    assert reds == [[[5, number]] for number in range(20)]
