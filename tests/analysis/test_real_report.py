"""analyze.py on the folders that the four scripts write."""

from harness import NAMES, ROOT, train
from madeup import report

HELD_OUT = "MiniGrid-Empty-6x6-v0"


def test_folders_that_the_four_scripts_wrote(tmp_path):
    for name in NAMES:
        train(
            ROOT / f"{name}.py",
            tmp_path / "runs" / name,
            "--eval-env-ids",
            f"{HELD_OUT}@max_steps=8",
        )
    result = report(tmp_path / "runs")
    assert "left out" not in result.text
    pairs = set(zip(result.comparisons["arm_a"], result.comparisons["arm_b"], strict=True))
    assert pairs == {("ppo_gnn_domain", "ppo_cnn_domain"), ("ppo_gnn_task", "ppo_cnn_task")}

    for _, metrics in result.scores.groupby("arm")["metric"]:
        assert set(metrics) >= {"dormant", "saturated", "weight_norm", "heldout_return"}
