import numpy as np
import pandas as pd
import pytest

import settings_figure
from harness import ROOT, scalars, table, train


def test_each_phase_gets_its_own_figures_and_each_run_its_setting(tmp_path, monkeypatch):
    longer = ["--phase-steps", 256, "--num-steps", 64, "--total-timesteps", 768]
    train(ROOT / "ppo_cnn_task.py", tmp_path / "a", *longer)
    train(ROOT / "ppo_cnn_task.py", tmp_path / "b", *longer, "--norm-adv")
    monkeypatch.setattr("sys.argv", ["tool", str(tmp_path), "--out", str(tmp_path)])
    settings_figure.main()

    phases = pd.read_csv(tmp_path / "phases.csv")
    assert phases["setting"].tolist() == ["--norm-adv"] * 3 + ["defaults"] * 3
    second = phases.query("setting == '--norm-adv' and step == 512").iloc[0]
    entropy = dict(scalars(tmp_path / "b")["losses/entropy"])
    saturated = table(tmp_path / "b", "metrics").query("step == 512 and name == 'saturated'")
    expected = [
        table(tmp_path / "b", "episodes").query("256 < step <= 512")["return"].mean(),
        np.mean([entropy[384], entropy[512]]),
        saturated["value"].item(),
    ]
    assert second[["return", "entropy", "saturated"]].tolist() == pytest.approx(expected, rel=1e-3)
    assert (tmp_path / "settings.png").read_bytes().startswith(b"\x89PNG")
