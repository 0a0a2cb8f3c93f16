"""The page, as a reader uses it in a browser."""

import base64
import itertools
import json
import math
import re

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from tests.browser import chromium
from tests.stored.files import command, curve, store, write_events

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("page")]

RANDOM = {"return_mean": 23.6, "length_mean": 9, "episodes": 10}
EXTENDED = {"return_mean": 18.98, "return_std": 5, "episodes": 99}


def write_run(folder, lr, seed, env="Toy-v0", nan_from=math.inf, policies=("default_policy",)):
    lines = []
    for n in range(1, 41):
        loss = math.nan if 100 * n >= nan_from else 1 / n
        learner = {
            p: {"entropy": lr * n, "q_mean": n, "td_error_mean": 0.1, "q_loss": 1} for p in policies
        }
        learner[policies[-1]]["q_loss"] = loss
        rl = {
            "step": 100 * n,
            "sampling": {
                "return_mean": 20 + n / lr / 10 + seed,
                "length_mean": 9,
                "episodes": 50 * n,
            },
            "step_zero": {"random": {**RANDOM, "extended": EXTENDED}},
            "learner": learner,
        }
        lines.append(
            json.dumps({"training_iteration": n, "time_total_s": n, "rl": rl, "mine": seed})
        )
    store(
        folder, "params.json", json.dumps({"env": env, "lr": lr, "seed": seed, "a" * 70: "b" * 200})
    )
    store(folder, "result.json", "\n".join(lines) + "\n")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    for lr, seed in itertools.product((0.01, 0.1), range(2)):
        write_run(folder / f"runs/lr{lr}_{seed}", lr, seed)
    seven = [f"p{number}" for number in range(7)]
    write_run(folder / "runs/blown", 0.01, 0, "Other-v0", nan_from=500, policies=seven)
    for env in ("C-v0", "D-v0"):
        write_events(folder / f"runs/{env}", curve("my/score", 5))
    assert command("report", folder / "runs", "--html", folder / "a.html").exit_code == 0
    return (folder / "a.html").as_uri()


@pytest.fixture(scope="module")
def browser(address):
    with chromium() as browser:
        browser.get(address)
        yield browser


@pytest.fixture
def page(browser):
    yield browser
    assert [each for each in browser.get_log("browser") if each["level"] == "SEVERE"] == []


def drawn(page, chart):
    """Scroll to a chart, and return its named lines once it is up to date."""
    page.execute_script("arguments[0].scrollIntoView()", chart)
    WebDriverWait(page, 20, 0.02).until(
        lambda _: page.execute_script("return upToDate.has(arguments[0])", chart)
    )
    traces = page.execute_script("return arguments[0].data", chart)
    return {trace["name"]: trace for trace in traces if trace.get("hoverinfo") != "skip"}


def click(page, element):
    page.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
    element.click()


def toy(page):
    return page.find_element(By.XPATH, "//section[h2='Toy-v0']")


def test_the_cards_account_for_every_run_and_environment(page):
    learning, healthy, better = (
        each.get_attribute("textContent") for each in page.find_elements(By.CLASS_NAME, "answer")
    )
    assert re.findall(r"In (\d) of 7 runs, (\w+ \w+)", learning) == [
        ("4", "the return"),
        ("1", "a value"),
        ("2", "there is"),
    ]
    assert re.search(r"NaN[^.]*, in 1 of 7 runs[^:]*?blown", healthy)
    assert "most checks could not run" in healthy
    assert all(f"{env}: " in better for env in ("Toy-v0", "Other-v0", "C-v0", "D-v0"))
    assert (
        "blown: NaN from step 500. It is ranked last."
        in page.find_element(By.TAG_NAME, "body").text
    )
    assert page.find_elements(By.CSS_SELECTOR, "#run-C-v0 .badge.good") == []


def test_a_cards_link_opens_the_run_with_one_baseline_and_the_nan_of_its_seventh_policy(page):
    click(page, page.find_element(By.LINK_TEXT, "blown"))
    run = page.find_element(By.ID, "run-blown")
    WebDriverWait(page, 20, 0.02).until(lambda _: run.get_attribute("open"))
    assert "random 18.98" in run.text
    assert "23.6" not in run.text
    assert "nan_or_inf" in run.find_element(By.CSS_SELECTOR, ".finding.error").text
    charts = {
        each.find_element(By.TAG_NAME, "figcaption").text: each.find_element(By.CLASS_NAME, "chart")
        for each in run.find_elements(By.TAG_NAME, "figure")
    }
    assert {"Q values", "TD error"} <= charts.keys()
    assert drawn(page, charts["Return"])["random policy"]["y"] == [18.98, 18.98]
    assert drawn(page, charts["Loss of the critic"])["p6 q loss"]["y"][3:5] == [0.25, None]
    assert [
        e.text for e in charts["Loss of the critic"].find_elements(By.CLASS_NAME, "annotation")
    ] == ["1,NaN"]
    overview = page.find_element(
        By.XPATH, "//section[h2='Other-v0']//div[contains(@class, 'chart')]"
    )
    assert drawn(page, overview)["NaN in blown"]["x"] == [500]


def test_any_metric_is_overlaid_by_config_or_by_run(page):
    section = toy(page)
    chosen = section.find_element(By.CLASS_NAME, "chosen")
    Select(section.find_element(By.CLASS_NAME, "metric")).select_by_visible_text("mine")
    assert [trace["y"][-1] for trace in drawn(page, chosen).values()] == [0.5, 0.5]
    click(page, section.find_element(By.CLASS_NAME, "by-run"))
    assert {name: trace["y"][-1] for name, trace in drawn(page, chosen).items()} == {
        f"lr{lr}_{seed}": seed for lr in (0.01, 0.1) for seed in (0, 1)
    }
    click(page, section.find_element(By.CLASS_NAME, "by-run"))


def test_a_run_is_hidden_or_isolated_in_all_charts_at_once(page):
    first, *_, last = toy(page).find_elements(By.CSS_SELECTOR, ".grid:not(.run *) .chart")
    run = page.find_element(By.ID, "run-lr0.1_1")
    click(page, run.find_element(By.XPATH, ".//button[.='only']"))
    assert list(drawn(page, first)) == ["lr0.1_1", "random policy"]
    assert list(drawn(page, last)) == ["lr0.1_1"]
    click(page, page.find_element(By.XPATH, "//button[.='show all']"))
    click(page, run.find_element(By.XPATH, ".//button[.='hide']"))
    assert drawn(page, first)["lr0.1_0"]["y"][-1] == 60
    assert not run.get_attribute("open")
    click(page, run.find_element(By.XPATH, ".//button[.='show']"))
    assert "lr0.1_0" not in drawn(page, first)


def test_the_labels_of_marks_never_overlap(page):
    marks = [
        {"step": step, "label": str(n), "name": "", "severity": "info"}
        for n, step in enumerate([1, 2, 60, 500, 510, 990])
    ]
    layout = page.execute_script("return layoutOfMarks(arguments[0], [0, 1000], 330)", marks)
    assert [each["text"] for each in layout["annotations"]] == ["0,1,2", "3,4", "5"]
    assert len(layout["shapes"]) == 6


def test_printing_keeps_every_chart(page):
    page.execute_script("""
        const isPrinted = (c) => c.querySelector(".trace") && c.checkVisibility();
        addEventListener("beforeprint", () => (window.printed = charts.filter(isPrinted).length));
    """)
    assert base64.b64decode(page.print_page()).startswith(b"%PDF")
    assert page.execute_script("return printed") == len(page.find_elements(By.CLASS_NAME, "chart"))


def test_the_config_leads_with_what_differs_and_fits_a_phone(page, address):
    size = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    page.get("about:blank")
    page.get(f"{address}#run-lr0.1_0")
    run = page.find_element(By.ID, "run-lr0.1_0")
    assert run.find_element(By.TAG_NAME, "dl").text.split() == ["lr", "0.1", "seed", "0"]
    click(page, run.find_element(By.XPATH, ".//summary[.='The other settings']"))
    boxes = [each.rect for each in run.find_elements(By.TAG_NAME, "dd")]
    assert all(box["width"] > 150 and box["x"] + box["width"] <= 390 for box in boxes)
    page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
