"""Runs each page's `python` blocks as one program, and follows its links."""

import re

import pytest

from tests.children import ROOT, run

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text("utf-8"), re.S | re.M))


def case(page):
    marks = [pytest.mark.slow] if "lifeguard.tf" in program(page) else []
    return pytest.param(page, marks=marks, id=page.name)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if program(page)])
def test_code_runs(page, tmp_path):
    from tests.ort import models

    if "lifeguard.tf" in program(page):
        pytest.importorskip("tensorflow")
    (tmp_path / "model.onnx").write_bytes(models.tiny())
    (tmp_path / "page.py").write_text(program(page), "utf-8")
    launch = """
        import subprocess, sys
        sys.exit(subprocess.call([sys.executable, "page.py"], cwd=sys.argv[1]))
    """
    result = run(launch, tmp_path, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {"", *(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)}


def is_broken(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or (target.suffix == ".md" and anchor not in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text("utf-8"))
    assert [link for link in links if is_broken(page, link)] == []
