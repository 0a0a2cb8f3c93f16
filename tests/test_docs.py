import re
from pathlib import Path

import pytest

from rl_metrics_plugin.stats import names

ROOT = Path(__file__).parents[1]


def markdown_rows(table):
    for row in table:
        name = f"`{row.name}`" if row.name else "none"
        sources = ", ".join(f"`{source}`" for source in row.sources)
        yield f"| {name} | {sources} | {row.when.value} | {row.meaning} |"


@pytest.mark.parametrize("table", ["EPISODES", "POLICY_EPISODES", "LEARNER", "GRADIENTS"])
def test_the_metrics_page_has_the_table_of_names(table):
    rows = "\n".join(markdown_rows(getattr(names, table)))
    assert f"--- |\n{rows}\n\n" in (ROOT / "docs/metrics.md").read_text()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
