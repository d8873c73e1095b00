"""Every example runs, and generated pages are current."""

import doctest
import re
import shutil
import subprocess

import pytest
import torch

import gradtx as gx
from docs.build import documented, pages
from tests.checks import ROOT, python
from tests.ranks.pool import run

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def _run_page(page, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(compile("\n".join(blocks(page)), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_pages_run(page, tmp_path, fresh_compiler):
    if page.name == "ranks.md":
        run(4, _run_page, page, tmp_path)
    else:
        _run_page(page, tmp_path)


@pytest.mark.parametrize("name", documented())
def test_docstrings_run(name):
    thing = documented()[name]
    assert thing.__doc__
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(thing, name, globs={"gx": gx, "torch": torch}):
        assert runner.run(test).failed == 0


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_generated_text_is_current():
    for path, text in pages().items():
        assert path.read_text() == text, f"{path.name} is out of date; run `make docs`"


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
    assert "was applied" in output and output.count(str(site)) == 2
