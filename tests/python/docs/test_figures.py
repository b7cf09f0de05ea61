"""The benchmarks' tables are those of their results. The studies test their own pages."""

import runpy

from docs.pages import ROOT


def test_the_performance_page_shows_the_committed_results():
    report = runpy.run_path(str(ROOT / "benchmarks/report.py"))
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    stale = page.replace("<!-- end -->", "| a stale row |\n<!-- end -->")
    assert report["rewritten"](stale) == page != stale
