"""The docs and the examples match the code."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import reference_pages

import petdino_core

ROOT = Path(__file__).parents[1]


def test_generated_pages_are_up_to_date():
    for path, text in reference_pages.render_pages().items():
        assert path.read_text() == text, f"run `make docs` to rewrite {path.name}"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_counting_example_counts_24_coins():
    assert len(runpy.run_path(ROOT / "examples" / "count_coins.py")["detections"]) == 24


def test_conversion_example_preserves_the_fingerprint(monkeypatch, tiny_model, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", str(tiny_model), str(tmp_path / "copy")])
    runpy.run_path(ROOT / "examples" / "convert_checkpoint.py")
    assert petdino_core.load(tmp_path / "copy").fingerprint == petdino_core.load(tiny_model).fingerprint
