"""Every example runs, and generated pages are current."""

import doctest
import inspect
import re
import shutil
import subprocess

import pytest
import torch

import gradtx as gx
from benchmarks.tables import pages
from tests.checks import ROOT, python
from tests.project.test_examples import torchrun
from tests.ranks.pool import run

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
COMPILING = "compiling", "ranks", "recipes"  # These take long.


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def documented():
    """The public functions and classes, each once, by the name that follows `gx.`."""
    found = {}
    for prefix, part in (("", gx), ("contrib.", gx.contrib), ("tree.", gx.tree)):
        for name in part.__all__:
            thing = getattr(part, name)
            if getattr(thing, "__module__", "").startswith("gradtx") and name == thing.__name__:
                found.setdefault(thing, prefix + name)
    return {name: thing for thing, name in found.items()}


def _run_page(page, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(compile("\n".join(blocks(page)), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.sweep] * (page.stem in COMPILING))
        for page in PAGES
        if blocks(page)
    ],
)
def test_pages_run(page, tmp_path, fresh_compiler):
    if page.name == "ranks.md":
        run(4, _run_page, page, tmp_path)
    else:
        _run_page(page, tmp_path)


@pytest.mark.sweep
def test_the_tutorial_runs_on_two_ranks(tmp_path):
    (tmp_path / "train.py").write_text("\n".join(blocks(ROOT / "docs" / "tutorial.md")))
    assert torchrun(2, tmp_path / "train.py").count("It came from rank 0") == 2


def test_the_reference_has_each_public_name_once():
    text = "".join(page.read_text() for page in (ROOT / "docs" / "api").glob("*.md"))
    paths = [f"{x.__module__}.{x.__name__}" for x in documented().values()]
    assert sorted(re.findall(r"^::: (\S+)", text, re.MULTILINE)) == sorted(paths)


def test_each_docstring_has_its_arguments_and_an_example():
    things = [x for x in documented().values() if x not in (gx.State, gx.Report)]
    members = (pair for x in things if inspect.isclass(x) for pair in vars(x).items())
    for thing in things + [x for name, x in members if inspect.isfunction(x) and name[0] != "_"]:
        described = set(re.findall(r"^    \**(\w+):", inspect.getdoc(thing), re.MULTILINE))
        assert described == inspect.signature(thing).parameters.keys() - {"self"}, thing
        assert ">>>" in thing.__doc__, thing
    assert len(str(inspect.signature(gx.adamw))) < 500


@pytest.mark.parametrize("name", documented())
def test_docstrings_run(name, monkeypatch):
    thing = documented()[name]
    monkeypatch.setenv("GRADTX_BACKEND", "torch")  # So many chains would take long to compile.
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(thing, name, globs={"gx": gx, "torch": torch}):
        assert runner.run(test).failed == 0


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_generated_text_is_current():
    for path, text in pages().items():
        assert path.read_text() == text, f"{path.name} is out of date; run benchmarks.tables"


@pytest.mark.parametrize("source", [pytest.param("wheel", marks=pytest.mark.sweep), "git"])
def test_the_readme_runs_from_an_installed_copy(source, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    for folder in ("gradtx", "gradtx_kernels"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
            subprocess.run([*git, *command], cwd=copy, check=True)
        target = f"git+{copy.as_uri()}"
    python("-m", "pip", "install", *offline, "--target", site, target)
    assert (site / "gradtx" / "py.typed").exists()
    script = (
        blocks(ROOT / "README.md")[0]
        + "\nimport gradtx_kernels; print(gx.__file__, gradtx_kernels.__file__)"
    )
    output = python("-c", script, cwd=site.parent, PYTHONPATH=site)
    assert output.startswith("tensor([ 1.0") or output.startswith("tensor([ 0.99")
    assert output.count(str(site)) == 2
