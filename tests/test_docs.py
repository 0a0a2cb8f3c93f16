import dataclasses
import re
from pathlib import Path

import pytest

from rl_metrics_plugin.health.checks import CHECKS
from rl_metrics_plugin.metrics.sources.rllib import names
from rl_metrics_plugin.trainer.config import APPOConfig, Config, ModelConfig
from rl_metrics_plugin.trainer.settings import keys_of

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


def check_rows():
    for check in CHECKS:
        threshold = "" if check.threshold is None else f"{check.threshold:,}"
        yield f"| `{check.name}` | {check.sign} | {threshold} | {check.patience} |"


def test_the_health_page_has_each_check_with_its_reasoning_and_its_broken_run():
    page, rows = (ROOT / "docs/health.md").read_text(), "\n".join(check_rows())
    assert f"--- |\n{rows}\n\n" in page
    for section in page.partition("## Why these thresholds")[2].split("## On real runs"):
        assert [check.name for check in CHECKS if f"`{check.name}`" not in section] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def setting_rows(kind):
    for field in dataclasses.fields(kind):
        if field.name in kind.__annotations__:
            keys = ", ".join(f"`{key}`" for key in keys_of(field))
            default = "{}" if field.name == "model" else repr(field.default).replace("'", '"')
            yield f"| {keys} | `{default}` | {field.metadata['help']} |"


@pytest.mark.parametrize("kind", [Config, APPOConfig, ModelConfig])
def test_the_settings_page_has_every_setting_with_its_default(kind):
    rows = "\n".join(setting_rows(kind))
    assert f"--- |\n{rows}\n" in (ROOT / "docs/settings.md").read_text()


def test_the_trainer_pages_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trainer.md").read_text(), re.DOTALL)
    names = {}
    for block in blocks[1:]:  # The first is a Tuner, which other tests run.
        exec(block, names)
    assert names["action"] in (0, 1)
    assert names["result"]["timesteps_total"] >= 10_000
