import base64
import io
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import bconv
from bconv import algebra, study
from bconv.envs.games import Levels
from bconv.envs.maze_engine import level_mazes
from bconv.envs.maze_text import parse_maze
from bconv.evaluate import Comparison, Episode, Evaluation, Score
from bconv.notebook import views
from bconv.records import Record
from bconv.report.study_figures import short_name
from bconv.study import circuit
from bconv.study.actions import Decision
from bconv.study.curves import Curves


def pictures(result):
    found = re.findall(r'base64,([^"]*)', result._repr_html_())
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in found]


def test_a_large_spectrum_shows_a_part_and_says_so():
    html = bconv.decompose(bconv.BConv2D(2, 300, 3))._repr_html_()
    assert "the first 4 of 300 channels" in html
    assert html.count("<img") == 2


def test_a_dense_spectrum_shows_its_eigenvalues_and_an_empty_one_its_repr():
    spectrum = bconv.decompose(bconv.FCBilinear(6, 4), torch.randn(1, 4))
    assert len(pictures(spectrum)) == 1
    assert spectrum.top(0)._repr_html_() is None


def test_a_maze_shows_each_thing_in_its_cell():
    (picture,) = pictures(parse_maze("M..\n##.\n.C."))
    colours = {(6, 6): views.MOUSE, (8, 7): views.CHEESE, (7, 6): views.WALL, (7, 8): views.FLOOR}
    for (row, column), colour in colours.items():
        assert (
            picture.getpixel([int((n + 0.5) * views.CELL_PIXELS) for n in (column, row)]) == colour
        )
    (bare,) = pictures(parse_maze("M.C", mode="hard").edit(cheese=None))
    assert views.CHEESE not in [colour for _, colour in bare.getcolors()]


def test_an_attribution_of_vectors_is_a_table():
    model = nn.Sequential(bconv.FCBilinear(4, 3))
    found = bconv.attribute(model, torch.randn(5, 4), 0.0, lambda y: y[:, 0])
    assert found._repr_html_().count(f"<td>{found.total.mean():+.3g}") == 2


def test_filter_images_show_their_examples():
    model = nn.Sequential(nn.Conv2d(1, 2, 3))
    images = bconv.visualise_filters(model, "0", torch.rand(4, 1, 8, 8), [0], top=1, steps=0)
    assert len(pictures(images)) == 1


def test_a_users_text_is_escaped():
    score = Score.of([Episode(3, 1.0, True, 3)])
    sets = {"<b>": Comparison(score, score)}
    html = Evaluation("maze", "easy", 0, False, [Levels("maze")], 0, sets)._repr_html_()
    assert "&lt;b&gt;" in html
    assert "<b>" not in html


# Markup, a formula that Matplotlib cannot parse, and a part of Bimpala's names.
NAME = "features_<b>$_$"


class Own(nn.Module):
    """Three actions, from float frames with two channels first."""

    def __init__(self):
        super().__init__()
        self.add_module(NAME, bconv.BConv2D(2, 3, 3, padding=1))
        self.dense, self.head = bconv.FCBilinear(3 * 6 * 8, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.dense(self.get_submodule(NAME)(x).flatten(1))), None


def test_a_users_agent_and_names_are_shown_as_they_are(tmp_path):
    agent, frames = Own().eval(), torch.randn(16, 2, 6, 8)
    examples = study.Examples(frames, {NAME: np.arange(16) % 2}, np.arange(16) // 2)
    scores, probes = study.probe_layers(agent, examples, [NAME])
    portrait = study.portray_pair(agent, probes[0], examples)
    assert np.shape(portrait.frames) == (2, 6, 8, 3)
    for result in scores, study.score_pairs(agent, probes, examples), portrait:
        html = result._repr_html_()
        assert html.count("features_&lt;b&gt;$_$") >= 2
        assert "<b>" not in html
        assert "mathjax_ignore" in html

    decision = study.split_decision(agent, frames[0])
    decision.save(tmp_path / "decision.json")
    assert Decision.load(tmp_path / "decision.json") == decision
    attribution = bconv.attribute(agent, frames[:1], 0.0, lambda outputs: outputs[0][:, 0])
    assert [len(pictures(result)) for result in (decision, attribution)] == [1, 1]


@pytest.mark.parametrize(
    ("name", "short"),
    [("conv_seqs.0.res_block1", "0.block1"), ("conv_seqs.2.pool", "2.pool"), (NAME, NAME)],
)
def test_only_bimpalas_names_are_shortened(name, short):
    assert short_name(name) == short


def test_an_algebra_study_shows_its_tables_and_verdicts():
    found = algebra.AlgebraStudy.load(Path(__file__).parents[1] / "algebra/algebra-v1.json")
    assert "Fourier entropy" in found._repr_html_()
    assert "Inconclusive" in found._repr_html_()


def test_the_studys_results_show_their_figures_and_tables(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "study/study-v2.tar.xz") as archive:
        (tmp_path / "study.json").write_bytes(archive.extractfile("study.json").read())
    found = study.Study.load(tmp_path / "study.json")
    assert "Inconclusive" in found._repr_html_()
    assert f"{found.probing.probes.rows[0].f1:.1%}" in found.probing.probes._repr_html_()
    curves = Curves.load(Path(study.__file__).with_name("maze16-curves.json"))
    for result in found.portrait, found.decision, found.actions_on_seeds, found.steering, curves:
        assert len(pictures(result)) == 1
    # A notebook stores the repr beside the picture.
    assert max(len(repr(each)) for each in (found.portrait, found.decision, found.steering)) < 9999


def test_a_circuit_shows_its_graph(monkeypatch):
    monkeypatch.setattr(circuit, "STEP_LIMIT", 1)
    mazes = [maze for maze in level_mazes(range(60)) if maze.size == 15]
    found = study.find_circuit(bconv.Bimpala(3, 4, 8), mazes[:2], mazes[2:4])
    assert len(pictures(found)) == 1
    assert "What patching the circuit restores" in found._repr_html_()


def test_a_record_without_a_view_keeps_its_repr():
    assert Record()._repr_html_() is None


def test_results_load_no_plotting_library_and_need_none():
    program = """
import sys, bconv, bconv.records
spectrum = bconv.decompose(bconv.FCBilinear(4, 2))
assert not {"matplotlib", "IPython", "bconv.notebook"} & set(sys.modules)
sys.modules["matplotlib"] = None
assert spectrum._repr_html_() is None
del sys.modules["matplotlib"]
sys.modules["sklearn"] = None
assert bconv.records.Record()._repr_html_() is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)
