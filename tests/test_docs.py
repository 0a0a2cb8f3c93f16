import re
from pathlib import Path

import pytest

from rl_metrics_plugin.health.base import meaning_of
from rl_metrics_plugin.health.checks import BUILT_IN
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.metrics.sources import tags
from rl_metrics_plugin.metrics.sources.rllib import names
from rl_metrics_plugin.trainer.config import APPOConfig, Config, ModelConfig
from rl_metrics_plugin.trainer.defaults import RECIPES
from rl_metrics_plugin.trainer.settings import keys_of, settings_of

ROOT = Path(__file__).parents[1]
TABLES = ["EPISODES", "POLICY_EPISODES", "LEARNER", "GRADIENTS"]


def markdown_rows(table):
    for row in table:
        name = f"`{row.name}`" if row.name else "none"
        sources = ", ".join(f"`{source}`" for source in row.sources)
        yield f"| {name} | {sources} | {row.when.value} |"


@pytest.mark.parametrize("table", [*TABLES, "DIVERGENCES"])
def test_the_page_on_rllibs_keys_has_the_table_of_names(table):
    rows = "\n".join(markdown_rows(getattr(names, table)))
    assert f"--- |\n{rows}\n\n" in (ROOT / "docs/rllib-keys.md").read_text()


def tag_rows(table):
    for row in table:
        remarks = ["negated"] * row.is_negated + [f"only without `{row.unless}`"] * bool(row.unless)
        yield f"| `{row.tag}` | {', '.join([f'`{row.name}`', *remarks])} |"


@pytest.mark.parametrize("table", [tags.STABLE_BASELINES3, tags.CLEANRL])
def test_the_page_on_other_libraries_has_their_tags(table):
    rows = "\n".join(tag_rows(table))
    assert f"--- |\n{rows}\n" in (ROOT / "docs/other-libraries.md").read_text()


def metric_rows(table):
    return (f"| `{metric.name}` | {metric.meaning} |" for metric in table)


@pytest.mark.parametrize("table", dict.fromkeys(filter(None, (g.metrics for g in schema.GROUPS))))
def test_the_metrics_page_has_every_metric_with_its_meaning(table):
    rows = "\n".join(metric_rows(table))
    assert f"--- |\n{rows}\n\n" in (ROOT / "docs/metrics.md").read_text()


@pytest.mark.parametrize("table", TABLES)
def test_each_of_rllibs_keys_maps_to_a_metric_of_the_schema(table):
    described = {metric.name for metric in getattr(schema, table)}
    assert {row.name for row in getattr(names, table)} - described <= {None}


def check_rows():
    for check in BUILT_IN:
        threshold = f"{check.threshold:,}" if hasattr(check, "threshold") else ""
        cells = f"`{check.name}`", meaning_of(check()), threshold, check.patience, check.severity
        yield f"| {' | '.join(map(str, cells))} |"


def test_the_health_page_has_each_check_with_its_reasoning():
    page, rows = (ROOT / "docs/health.md").read_text(), "\n".join(check_rows())
    assert f"--- |\n{rows}\n\n" in page
    reasons = page.partition("## Why these thresholds")[2]
    assert [check.name for check in BUILT_IN if f"`{check.name}`" not in reasons] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def setting_rows(kind):
    for field in settings_of(kind):
        if field.name in kind.__annotations__:
            keys = ", ".join(f"`{key}`" for key in keys_of(field))
            default = "{}" if field.name == "model" else repr(field.default).replace("'", '"')
            yield f"| {keys} | `{default}` | {field.metadata['help']} |"


@pytest.mark.parametrize("kind", [Config, APPOConfig, ModelConfig])
def test_the_settings_page_has_every_setting_with_its_default(kind):
    rows = "\n".join(setting_rows(kind))
    assert f"--- |\n{rows}\n" in (ROOT / "docs/settings.md").read_text()


def recipe_rows():
    for (kind, network), sizes in RECIPES.items():
        cells = (
            "APPO" if kind is APPOConfig else "IMPALA",
            network,
            *(f"`{size}`" for size in sizes),
        )
        yield f"| {' | '.join(cells)} |"


def test_the_settings_page_has_the_default_sizes():
    assert (
        "--- |\n{}\n\n".format("\n".join(recipe_rows())) in (ROOT / "docs/settings.md").read_text()
    )


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_trainer_pages_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in python_blocks("trainer.md")[1:]:  # The first is a Tuner, which other tests run.
        exec(block, names)
    assert names["action"] in (0, 1)
    assert names["result"]["timesteps_total"] >= 10_000


def test_the_python_on_other_libraries_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in python_blocks("other-libraries.md"):
        exec(block, names)
    assert names["result"]["rl"]["health"]["plugin_faults"] == 0


def test_the_extending_pages_python_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in python_blocks("extending.md"):
        exec(block, names)
    assert capsys.readouterr().out == "{'rewarded': 1.0, 'top_reward': 1.0}\n"
    with names["attach"](names["trainer"], logdir="runs/rewards", callbacks=names["callbacks"]):
        rl = names["trainer"].train()["rl"]
    health, dead = rl["health"], rl["diagnostics"]["default_policy"]["dead_units"]
    assert [0 <= share < 1 for share in dead.values()] == [True] * 3  # The policy ends in tanh.
    assert (health["checks"]["rewards_vanished"], health["plugin_faults"]) == (0, 0)
