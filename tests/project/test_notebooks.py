import pytest

from tests.checks import ROOT

nbformat = pytest.importorskip("nbformat")
every_notebook = pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)


def has_picture(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return any("image/png" in output.get("data", {}) for output in outputs)


@every_notebook
def test_it_is_committed_with_its_outputs(path):
    notebook = nbformat.read(path, 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert has_picture(notebook)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@every_notebook
def test_it_runs(path):
    from nbclient import NotebookClient

    assert has_picture(NotebookClient(nbformat.read(path, 4), timeout=900).execute())
