import json
import re
from pathlib import Path

import pytest
import torch

from docs import tables
from rl_metrics_plugin.health.checks import BUILT_IN
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.metrics.sources import rllib_layouts
from tests.trainer.probes import learner_of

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
    page = (ROOT / "docs/reference/health-checks.md").read_text()
    reasons = page.partition("## Why these thresholds")[2]
    assert [check.name for check in BUILT_IN if f"`{check.name}`" not in reasons] == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {"", *(re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings)}


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *tables.PAGES], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in tables.PAGES if str(page.relative_to(ROOT)) not in readme] == []


def test_each_built_in_check_has_advice_for_its_table():
    assert [check.name for check in BUILT_IN if not check.tips] == []


def blocks_of(guide, language="python"):
    return re.findall(
        f"```{language}\n(.*?)```", (ROOT / "docs/guides" / guide).read_text(), re.DOTALL
    )


@pytest.fixture
def run_guide(tmp_path, monkeypatch):
    """Run a guide's Python in an empty folder, and return its variables."""
    monkeypatch.chdir(tmp_path)

    def run(guide, first_block=0):
        names = {}
        for block in blocks_of(guide)[first_block:]:
            exec(block, names)
        return names

    return run


def test_the_guide_to_training_runs(run_guide):
    names = run_guide("train.md", first_block=1)  # The first is a Tuner, which other tests run.
    assert names["action"] in (0, 1)


def test_the_guide_to_a_custom_model_runs(run_guide):
    names = run_guide("own-model.md")
    assert names["result"]["rl"]["learner"]["default_policy"]["extra_losses"]["reconstruction"] > 0
    assert names["privileged"].train()["timesteps_total"] >= 10_000
    torso = learner_of(names["pretrained"]).model.network.torso
    assert torso.custom_encoder.module.layer.bias.equal(torch.load("encoder.pt")["layer.bias"])


def test_the_guide_to_self_play_runs(run_guide):
    names = run_guide("self-play.md")
    assert names["evaluation"]["rating"] > -200
    assert 0 < names["sampling"]["win_rate"] < 1


def test_the_guide_to_several_agents_runs(run_guide):
    assert run_guide("several-agents.md")["result"]["rl"]["learner"].keys() == {"left", "right"}


def test_the_guide_to_a_logger_runs(run_guide):
    run_guide("own-logger.md")
    step, mean = json.loads(Path("runs/logged/returns.jsonl").read_text())
    assert step >= 10_000
    assert 10 < mean < 500


def test_the_guide_to_other_libraries_runs(run_guide):
    assert run_guide("watch-other-libraries.md")["result"]["rl"]["health"]["plugin_faults"] == 0


def test_the_guide_to_diagnostics_and_checks_runs(run_guide, capsys):
    names = run_guide("own-metric-or-check.md")
    assert capsys.readouterr().out == "{'rewarded': 1.0, 'top_reward': 1.0}\n"
    with names["attach"](names["trainer"], logdir="runs/rewards", callbacks=names["callbacks"]):
        rl = names["trainer"].train()["rl"]
    health, dead = rl["health"], rl["diagnostics"]["default_policy"]["dead_units"]
    assert [0 <= share < 1 for share in dead.values()] == [True] * 3  # The policy ends in tanh.
    assert (health["checks"]["rewards_vanished"], health["plugin_faults"]) == (0, 0)


def test_the_guide_to_silent_bugs_runs_and_finds_its_bug(run_guide, warned):
    run_guide("find-silent-bugs.md")
    (warning,) = warned()
    assert "time_limit_not_bootstrapped, at step 60: In 3 of 3 rows" in warning


def test_the_guide_to_goals_runs(run_guide):
    goal = run_guide("judge-by.md")["callbacks"][-1].requested_options.judged_by
    assert (goal.metric, goal.stage) == ("rl/sampling/success_rate", "rl/sampling/info/level")


def test_the_guide_to_alerts_runs(run_guide):
    assert [event.kind for event in run_guide("know-while-it-runs.md")["heard"]] == ["end"]
