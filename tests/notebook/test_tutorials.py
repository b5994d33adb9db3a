"""The tutorials run in a real kernel, and what their prose claims holds for what they compute."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TUTORIALS = sorted((Path(__file__).parents[2] / "docs/tutorials").glob("*.ipynb"))
# Each runs as one more cell.
CLAIMS = {
    "digits": """
sizes = spectrum.eigenvalues.abs()
assert (sizes[:, 16] < 0.1 * sizes[:, 0]).all()
zero = top[0].view(8, 8)
assert zero[3:5, 3:5].mean() * zero[2:6, [2, 5]].mean() < 0
assert error < 1e-3
assert largest[8] > largest[64] - 0.02 and random[8] < 0.5
assert wrong != right and abs(terms.sum() - margins[worst]) < 1e-3
assert fooled(0.3 * patterns) > 0.5 and fooled(0.3 * shuffled) < 0.1
""",
    "own-model": """
assert accuracy > 0.85
assert list(found) == ["first.a*b"] and list(found.near_misses) == ["second.a*b"]
assert attribution.unexplained.abs().max() < 1e-3
whole, along, two, control = effects.values()
assert along / 2 < two < 0.75 * whole and two > 2 * control, effects
""",
    "maze-circuit": """
assert 0.4 < attribution.products[block].sum() / total < 0.65
assert abs(attribution.products["hidden_fc"].sum() / total - 1) < 1e-3
assert abs(crossing.trace() / attribution.products[block].sum() - 1) < 1e-3
assert shares[first] > 0.8 * attribution.products[block].sum() / total
assert (misses <= 1).float().mean() > 0.9
whole, alone, rest = restored.values()
assert alone > 0.5 and abs(alone - whole) < 0.1 and abs(rest) < 0.1, restored
intact, removed, turned, bumped = reached.values()
assert min(intact[0], removed[0]) > 0.7, reached
assert max(removed[1], turned[1]) < 0.1 and 0.4 < bumped[1] < 0.7, reached
""",
}
PICTURES = {"digits": 4, "own-model": 2, "maze-circuit": 5}

each_tutorial = pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)


@each_tutorial
def test_it_runs_and_its_claims_hold(path, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))
    NotebookClient(notebook).execute(cwd=tmp_path)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    shown = [output.data for output in outputs if "data" in output]
    pictures = [
        data
        for data in shown
        if "<img" in data.get("text/html", "")
        or data.keys() & {"image/png", "application/vnd.jupyter.widget-view+json"}
    ]
    assert len(pictures) == PICTURES[path.stem]


@each_tutorial
def test_it_is_stored_without_outputs_and_its_links_lead_somewhere(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs") and not cell.get("execution_count")
        if cell.cell_type == "markdown":
            for target in re.findall(r"\]\((?!http)([^)#]*)", cell.source):
                assert (path.parent / target).exists(), target
