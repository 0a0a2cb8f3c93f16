"""A real run in the real TensorBoard."""

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from rl_metrics_plugin import APPO, HealthChecks, default_callbacks, normalize
from rl_metrics_plugin.loggers.tensorboard.dashboard import description_of
from tests import recorded
from tests.board import Run, serve
from tests.browser import chromium
from tests.planted import watched
from tests.trainer.probes import MINIBATCHES


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    callbacks = [*default_callbacks(), HealthChecks(kl_spike=0)]
    with watched(
        APPO(config={**MINIBATCHES, "evaluation_interval": 1}), folder / "run", callbacks
    ) as built:
        for _ in range(3):
            built.train()
    return folder


@pytest.mark.parametrize("load_fast", [True, False])
def test_each_of_our_charts_has_a_description(logdir, load_fast):
    run = Run(logdir / "run")
    with serve(logdir, load_fast=load_fast) as server:
        for plugin in ("scalars", "histograms"):
            ours = {tag for tag in run.tags(plugin) if not tag.startswith("ray/tune/")}
            server.wait(lambda p=plugin, o=ours: o <= server.get(f"{p}/tags").get("run", {}).keys())
            served = server.get(f"{plugin}/tags")["run"]
            assert ours
            assert [tag for tag in ours if not served[tag]["description"]] == []


@pytest.mark.parametrize("name", recorded.names("train_result"))
def test_so_has_each_figure_of_rllibs(name):
    rl = normalize(recorded.results(name)[-1])["rl"]
    assert [tag for tag in recorded.flat(rl) if not description_of(tag)] == ["step"]


@pytest.mark.slow
def test_the_first_screen_says_if_it_is_learning_and_if_it_is_healthy(logdir):
    with chromium() as page, serve(logdir, load_fast=True) as server:
        server.wait(lambda: len(server.points("run", "at_a_glance/2_warnings")) == 3)
        page.get(server.url)

        def drawn_cards(page):
            cards = page.find_elements(By.CSS_SELECTOR, "scalar-card:has(line-chart)")
            return cards[:2] if len(cards) >= 2 else None

        cards = WebDriverWait(page, 120).until(drawn_cards)
        titles = ["".join(card.text.splitlines()[:2]) for card in cards]
        assert titles == ["at_a_glance/1_return", "at_a_glance/2_warnings"]
        height = page.execute_script("return innerHeight")
        assert all(card.rect["y"] + card.rect["height"] <= height for card in cards)
