"""The benchmark's bookkeeping. No test here depends on how fast anything is."""

from collections import Counter

import ppo_cnn_domain
import speed


def test_a_row_pairs_each_run_with_its_neighbour():
    ours = [
        Counter(main=m, collect_rollout=0.3 * m, acting=0.1 * m, update=0.5 * m, views=100)
        for m in (1, 2, 5)
    ]
    row = speed.figures(1000, ours, theirs=[4, 10, 10], view_seconds=0.01)
    assert row == ["500 (200-1000)", "100 (100-250)", "4.0 (2.0-5.0)", "20%", "10%", "50%", "75%"]


def test_operations_of_the_cnn_worked_out_by_hand():
    first, others = 3 * 32 * 9 * 49, 32 * 64 * 9 * 49 + 64 * 112 * 9 * 25 + 2800 * 128
    heads = 2 * (128 * 64 + 64 * 64) + 64 * 8
    assert speed.operations_per_view(ppo_cnn_domain) == 2 * (
        2 * first + 3 * (others + heads)
    )  # views need no gradient


def test_only_the_views_of_updates_are_counted_and_the_script_is_put_back():
    update, flags = (
        ppo_cnn_domain.update,
        "--num-envs 2 --num-steps 8 --num-minibatches 1 --total-timesteps 32",
    )
    spent = speed.time_ours(ppo_cnn_domain, f"{flags} --no-cuda")
    assert (
        spent["views"] == 2 * 4 * 16 and ppo_cnn_domain.update is update
    )  # rollouts, epochs, views


def test_a_shorter_run_of_the_baseline_is_scaled_to_our_steps(monkeypatch):
    monkeypatch.setattr(speed, "time_theirs", lambda script, env, steps, *_: 1 + steps / 1000)
    _, seconds = speed.race(
        speed.Args(baseline_steps=2000), {"": None}, "Env", steps=8000, repeats=1
    )
    assert seconds == [12]
