import numpy as np
import pytest
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX

from harness import SMALL_TASKS, table, train

DOOR, OBJECT = "MiniGrid-GoToDoor-8x8-v0", "MiniGrid-GoToObject-8x8-N2-v0"
SHOWN = dict(
    wall="lava",
    door="wall",
    key="goal",
    ball="floor",
    box="door",
    goal="box",
    lava="ball",
    floor="key",
)
SWAPPED = dict(red="purple", purple="red", green="yellow", yellow="green", blue="grey", grey="blue")


def show(env, kind, colour, state=0):
    shown = env.observation(
        np.array([[[OBJECT_TO_IDX[kind], COLOR_TO_IDX[colour], state]]], np.uint8)
    )[0, 0]
    return shown.tolist()


def play(env, actions):
    """Views, each step's (reward, terminated, truncated), and each episode's switched share."""
    views, outcomes, shares = [env.reset(seed=5)[0]], [], []
    for action in actions:
        view, *outcome, info = env.step(int(action))
        if any(outcome[1:]):
            shares.append(info["switched"])
            view, _ = env.reset()
        views.append(view)
        outcomes.append(outcome)
    return np.array(views), outcomes, np.array(shares)


def test_the_default_table(domain_script):
    env = domain_script.make_eval_env(domain_script.Args(), DOOR, "switched")
    env.reset(seed=0)
    for kind, new_kind in SHOWN.items():
        for colour, new_colour in SWAPPED.items():
            assert show(env, kind, colour, 2) == [
                OBJECT_TO_IDX[new_kind],
                COLOR_TO_IDX[new_colour],
                2,
            ]
    assert show(env, "empty", "red") == [1, 0, 0] and show(env, "unseen", "red") == [0, 0, 0]


def test_relabel_replaces_both_tables(domain_script):
    env = domain_script.make_eval_env(
        domain_script.Args(relabel=("wall:key", "red:blue")), DOOR, "switched"
    )
    env.reset(seed=0)
    assert show(env, "wall", "grey") == [OBJECT_TO_IDX["key"], COLOR_TO_IDX["grey"], 0]
    assert show(env, "door", "red") == [OBJECT_TO_IDX["door"], COLOR_TO_IDX["blue"], 0]


def test_unseen_draws_a_new_permutation_for_each_episode(domain_script):
    env, tables = domain_script.make_eval_env(domain_script.Args(), DOOR, "unseen"), set()
    for seed in range(10):
        env.reset(seed=seed)
        kinds, colours = (
            [show(env, x, "red")[0] for x in SHOWN],
            [show(env, "key", x)[1] for x in SWAPPED],
        )
        assert sorted(kinds) == list(range(2, 10)) and sorted(colours) == list(range(6))
        tables.add((*kinds, *colours))
    assert len(tables) == 10


@pytest.mark.parametrize("env_id", ["MiniGrid-Empty-5x5-v0", DOOR, OBJECT])
def test_a_switch_changes_the_view_and_nothing_else(domain_script, env_id):
    actions = np.random.default_rng(0).choice([0, 1, 2, 2, 2, 6], 1000)
    envs = [
        domain_script.make_eval_env(domain_script.Args(), env_id, domain)
        for domain in domain_script.DOMAINS
    ]
    (views, outcomes, _), *others = (play(env, actions) for env in envs)
    assert any(reward > 0 for reward, _, _ in outcomes)
    for other_views, other_outcomes, _ in others:
        assert other_outcomes == outcomes and (other_views != views).any()


@pytest.mark.parametrize("prob", [0, 0.2, 0.5, 1])
def test_the_share_of_switched_episodes(domain_script, prob):
    env = domain_script.make_train_env(domain_script.Args(env_id=DOOR, switch_prob=prob), 0)
    views, _, shares = play(env, [6] * 600)  # "done" ends an episode at once
    shows_lava = (views[:-1, ..., 0] == OBJECT_TO_IDX["lava"]).any((1, 2))
    assert (shares == shows_lava).all()
    assert shares.mean() == pytest.approx(prob, abs=3 * (prob * (1 - prob) / 600) ** 0.5)


def test_switching_at_every_step_logs_the_share_of_views(domain_script):
    env = domain_script.make_train_env(domain_script.Args(env_id=DOOR, switch_every="step"), 0)
    views, _, shares = play(env, ([0] * 9 + [6]) * 20)
    shows_lava = (views[:-1, ..., 0] == OBJECT_TO_IDX["lava"]).any((1, 2)).reshape(20, 10)
    assert (
        shares == pytest.approx(shows_lava.mean(1))
        and 0.35 < shares.mean() < 0.65
        and shares.std() < 0.3
    )


def test_switch_start_makes_one_lasting_switch(domain_script, tmp_path):
    train(domain_script, tmp_path, "--switch-prob", 1, "--switch-start", 65)
    assert table(tmp_path, "episodes").groupby("phase")["switched"].mean().tolist() == [0, 0, 1]


def test_tasks_take_turns_and_all_are_evaluated_after_each_phase(task_script, tmp_path):
    train(task_script, tmp_path, "--phase-steps", 250, "--num-steps", 50, "--total-timesteps", 1500)
    episodes, evals = table(tmp_path, "episodes"), table(tmp_path, "evals")
    assert (
        set(episodes["phase"]) == set(range(6))
        and (episodes["phase"] == (episodes["step"] - 1) // 250).all()
    )
    assert episodes["env_id"].tolist() == [SMALL_TASKS[phase % 3] for phase in episodes["phase"]]
    assert (
        episodes["length"] * 2 <= episodes["step"] - 250 * episodes["phase"]
    ).all()  # none began in the last phase
    assert evals[["step", "env_id"]].values.tolist() == [
        [s, x] for s in range(0, 1501, 250) for x in SMALL_TASKS
    ]
    assert not episodes["switched"].any() and set(evals["domain"]) == {"original"}


@pytest.mark.parametrize(
    ("name", "actions"), [("DoorKey-5x5", 7), ("LavaCrossingS9N1", 7), ("Dynamic-Obstacles-5x5", 3)]
)
def test_other_minigrid_environments_train(script, tmp_path, name, actions):
    flag = "--env-id" if script.EXPERIMENT == "domain" else "--env-ids"
    train(
        script,
        tmp_path,
        flag,
        f"MiniGrid-{name}",
        "--total-timesteps",
        64,
        "--eval-episodes",
        1,
        "--observe-mission",
    )
    assert table(tmp_path, "evals").iloc[-1][["step", "env_id"]].tolist() == [
        64,
        f"MiniGrid-{name}-v0",
    ]
    assert script.load_agent(tmp_path).actor[-1].out_features == actions


def test_a_visit_may_last_several_phases(task_script, tmp_path):
    train(task_script, tmp_path, "--task-steps", 128, 64, 64, "--total-timesteps", 320)
    played = table(tmp_path, "episodes").groupby("phase")["env_id"].first()
    expected = [SMALL_TASKS[i] for i in (0, 0, 1, 2, 0)]
    assert played.to_dict().items() <= dict(enumerate(expected)).items() and len(played) >= 4


def test_a_seed_fixes_the_unseen_look(domain_script):
    env = domain_script.make_eval_env(domain_script.Args(), DOOR, "unseen")
    assert len({env.reset(seed=7)[0].tobytes() for _ in range(3)}) == 1
