import re
from pathlib import Path

import pytest

from docs import tables
from rl_metrics_plugin.health.checks import BUILT_IN
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.metrics.sources import rllib_layouts

ROOT = Path(__file__).parents[1]
TABLES = ["EPISODES", "POLICY_EPISODES", "LEARNER", "GRADIENTS"]


def test_the_manual_has_each_table_as_the_code_gives_it():
    pages = [page.read_text() for page in tables.PAGES]
    assert list(map(tables.with_tables, pages)) == pages, "Run `make docs`."
    marked = [name for page in pages for _, name in tables.MARKED.findall(page)]
    assert sorted(marked) == sorted(tables.all_tables())


@pytest.mark.parametrize("table", TABLES)
def test_each_of_rllibs_keys_maps_to_a_metric_of_the_schema(table):
    described = {metric.name for metric in getattr(schema, table)}
    assert {row.name for row in getattr(rllib_layouts, table)} - described <= {None}


def test_the_health_page_has_the_reasoning_of_each_check():
    page = (ROOT / "docs/health.md").read_text()
    reasons = page.partition("## Why these thresholds")[2]
    assert [check.name for check in BUILT_IN if f"`{check.name}`" not in reasons] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
