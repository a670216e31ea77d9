import importlib
import json
import re

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/tagging.md", "docs/training.md"])
def test_the_python_examples_run(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(example, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_studys_tables_are_those_of_its_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/study")
    tables = importlib.import_module("tables")
    page = tables.PAGE.read_text(encoding="utf-8")
    assert tables.with_tables(page, json.loads(tables.RESULTS.read_text())) == page
    assert tables.with_tables(page, {}) != page
