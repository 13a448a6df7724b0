"""What analyze.py's figures show, and that they are fit to print."""

from itertools import product

import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.image import imread
from pytest import approx
from scipy import stats

import analyze
from madeup import add_heldout, add_metrics, domain_run, drawn, load_arms, report, task_run
from sweep import picture

RATES = [0.001, 5e-05, 0.0001]  # in neither numeric nor alphabetical order
FINALS = [0.2, 0.3, 0.7]


def legend_of(figure):
    [legend] = figure.legends
    labels = [text.get_text().strip() for text in legend.get_texts()]
    colours = [line.get_color() for line in legend.get_lines()]
    return legend.get_title().get_text(), dict(zip(labels, colours, strict=True))


def curves_of(root):
    curves = analyze.training_curves(load_arms(root))
    return curves[["step", "seed", "return"]].values.tolist()


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    """Arm `b` lacks what only the others have, and so is missing from some figures."""
    root = tmp_path_factory.mktemp("runs")
    for seed, final in enumerate(FINALS):
        domain_run(root, "a", seed, [[0] * 6 + [final]] * 3)
        task_run(root, "b", seed, {"A": [0, 0.8, 0.5, 0.9, 0.3], "B": [0, 0.1, 0.6, 0.6, final]})
        folder = task_run(root, "c", seed)
        add_heldout(folder, C=[final] * 7)
        add_metrics(folder, {"mine": range(7)})
    return drawn(root, "--label", "c=Zed")


def test_every_figure_is_sized_and_labelled_for_a_paper(figures):
    shared = {"heatmap", "sequence"}
    own = {"figure3", "domains", "figure4", "tasks", "task_heldout", "task_metrics"}
    assert set(figures) == shared | own
    for name, figure in figures.items():
        assert figure.get_figwidth() in (3.25, 6.75), name
        axes = [ax for ax in figure.axes if ax.get_label() != "<colorbar>"]
        assert all(ax.get_xlabel() and (ax.get_ylabel() or name == "heatmap") for ax in axes), name
        if len(axes) > 1:
            letters = [ax.get_title()[1] for ax in axes]
            assert letters == sorted(set(letters)) and letters[0][0] == "A", name


def test_an_arm_keeps_its_colour_and_each_legend_explains_the_band(figures):
    colours = {"a (n=3)": "#0072B2", "b (n=3)": "#0072B2", "Zed (n=3)": "#D55E00"}
    for name in set(figures) - {"heatmap"}:
        title, entries = legend_of(figures[name])
        assert entries and entries.items() <= colours.items(), name
        assert ("worst to best" if name == "figure3" else "95%") in title
        lines = [line for line in figures[name].axes[0].lines if line.get_color() != "0.85"]
        assert {to_hex(line.get_color()).upper() for line in lines} == set(entries.values()), name


def test_a_band_is_student_s_interval_over_seeds(figures):
    corners = figures["domains"].axes[0].collections[0].get_paths()[0].vertices
    last = corners[corners[:, 0] == 180, 1]
    assert (last.min(), last.max()) == approx(stats.ttest_1samp(FINALS, 0).confidence_interval())


def test_the_heat_map_has_a_row_for_each_task_and_a_column_for_each_phase(figures):
    ax = figures["heatmap"].axes[0]
    expected = np.array([[0.8, 0.5, 0.9, 0.3], [0.1, 0.6, 0.6, 0.4]])
    assert np.array(ax.collections[0].get_array()).reshape(2, 4) == approx(expected)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["A", "B"]


@pytest.mark.parametrize("count", [9, 14])
def test_many_arms_get_a_colour_each_and_no_bands(tmp_path, count):
    for number, seed in product(range(count), (1, 2)):
        domain_run(tmp_path, f"arm{number}", seed)
    figure = drawn(tmp_path, paper=False)["domains"]
    title, entries = legend_of(figure)
    assert len(set(map(to_hex, entries.values()))) == count
    assert "interval" not in title and not figure.axes[0].collections


def test_the_users_own_curves(figures):
    assert list(figures["task_metrics"].axes[0].lines[0].get_ydata()) == list(range(7))
    assert figures["task_heldout"].axes[0].lines[0].get_ydata() == approx([0.4] * 7)


def test_figure_4_gives_each_task_its_own_visits(tmp_path):
    task_run(tmp_path, episodes=[(step, 0, step / 1000) for step in range(10, 181, 10)])
    curves = analyze.training_curves(load_arms(tmp_path)).query("env_id == 'B'")
    assert list(curves["step"]) == list(range(10, 91, 10))
    assert list(1000 * curves["return"]) == approx([40, 50, 60, 100, 110, 120, 160, 170, 180])


@pytest.mark.parametrize("seeds", [1, 2])
def test_one_lucky_episode_does_not_draw_an_untrained_agent_high(tmp_path, seeds):
    timeouts = [(2048, 0, 0, 256)] * 7
    steady = [(4000, 0, 0.5, 500)] * 2
    logs = [[(800, 0, 0.75, 100), *timeouts, *steady], [*timeouts, *steady]]
    for seed in range(seeds):
        domain_run(tmp_path, "cnn", seed, [[0, 0]] * 3, logs[seed], phase_steps=4000)
    expected = [[3000, 0, 0], [3000, 1, 0], [4000, 0, 0.5], [4000, 1, 0.5]]
    assert sorted(curves_of(tmp_path)) == [row for row in expected if row[1] < seeds]


def test_a_seed_that_ends_no_episode_is_not_dropped_from_the_mean(tmp_path):
    domain_run(tmp_path, seed=1, episodes=[(170, 0, 0, 600)])
    assert curves_of(tmp_path)
    domain_run(tmp_path, seed=2, episodes=[])
    assert not curves_of(tmp_path)


def test_a_sweep_is_drawn_against_each_flag_that_varies(tmp_path):
    for rate, gamma in product(RATES, [0.5, 0.25]):
        scores = [[0, 100 * rate + gamma]] * 3
        domain_run(tmp_path, scores=scores, learning_rate=rate, gamma=gamma)
    arms = load_arms(tmp_path)
    figure = picture.figure_of(arms, picture.rows_of(arms))
    assert [ax.get_xlabel() for ax in figure.axes] == ["--gamma", "--learning-rate"]
    ax = figure.axes[1]
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["5e-05", "0.0001", "0.001"]
    grey = [list(line.get_ydata()) for line in ax.lines if line.get_color() == "0.75"]
    assert sorted(grey) == [approx([0.255, 0.26, 0.35]), approx([0.505, 0.51, 0.6])]


def test_runs_that_lack_a_log_still_get_the_other_figures(tmp_path):
    domain_run(tmp_path, eval_episodes=0, episodes=[])
    task_run(tmp_path, "bare", eval_episodes=0, episodes=[])
    assert set(drawn(tmp_path)) == set()
    domain_run(tmp_path, "other", eval_episodes=0)
    task_run(tmp_path, "third", episodes=[])
    assert set(drawn(tmp_path)) == {"figure3", "sequence", "tasks", "heatmap"}


def test_saved_figures_have_truetype_fonts_and_names_that_stay_text(tmp_path):
    domain_run(tmp_path, "_a $x^$", eval_episodes=0)  # as mathematics, it would stop the drawing
    result = report(tmp_path, figures=True)
    pdf = (result.out / "figure3.pdf").read_bytes()
    assert b"/CIDFontType2" in pdf and b"/Type3" not in pdf
    assert imread(result.out / "figure3.png").shape[1] == 1350 and "(figure3.png)" in result.text
