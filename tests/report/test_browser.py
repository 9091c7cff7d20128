"""The page in a real browser."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from report.made_runs import JUNK, JUNK_ROW, SPIKE, falling_loss, finding, recorded_run, series
from trainwreck.analysis.diagnosis import diagnose_runs
from trainwreck.report.page.document import write_page
from trainwreck.report.text import plain
from trainwreck.run.model import LabelledRun, Run

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    lacking = pytest.fail if os.environ.get("CI") else pytest.skip
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        lacking("there is no Chromium on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        lacking("playwright is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of some runs. The test fails if the page reports an error or asks for anything."""
    page = browser.new_page(viewport={"width": 1300, "height": 1000})
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith("page.html") or trouble.append(request.url))

    def open_page(*runs, label="run", findings=None):
        diagnosis = diagnose_runs([LabelledRun(label, run) for run in runs])
        if findings is not None:
            diagnosis = replace(diagnosis, findings=findings)
        write_page(tmp_path / "page.html", diagnosis, runs, label)
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()
    assert trouble == []


def ring(page, step):
    return page.get_by_role("button", name=f"Samples of step {step}", exact=True)


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def open_step(page):
    return page.inner_text("#samples h2")


def test_findings_come_first_and_are_marked_on_the_curves(show):
    page = show(recorded_run(), findings=[finding(step=SPIKE)])
    titles = page.locator("figure h3").all_inner_texts()
    assert titles == ["Loss", "Gradient norm", "Learning rate", "Gradient norm by layer"]
    assert centre(page.locator(".finding"))[1] < page.locator("#charts").bounding_box()["y"]
    assert page.locator(".mark text").all_text_contents() == ["eos-never-trained"]
    marks = [centre(line)[0] for line in page.locator(".mark line").all()]
    assert marks == pytest.approx([centre(ring(page, SPIKE))[0]] * 3, abs=1)


def test_a_click_near_a_spike_opens_its_samples_coloured_by_loss(show):
    page = show(recorded_run())
    ring(page, 60).click()
    assert "No batch was kept from rank 1" in page.inner_text("#samples")
    x, y = centre(ring(page, SPIKE))
    page.mouse.click(x + 6, y + 80)
    assert open_step(page) == f"Step {SPIKE}"
    sample = page.locator(".sample").first
    assert f"row {JUNK_ROW}" in sample.inner_text()
    colours = {
        sample.get_by_title(title).first.evaluate("token => getComputedStyle(token).backgroundColor")
        for title in ("not supervised", "loss 11")
    } | {sample.get_by_title("loss 1", exact=True).first.evaluate("t => getComputedStyle(t).backgroundColor")}
    assert len(colours) == 3


def test_the_keyboard_opens_steps(show):
    page = show(recorded_run())
    ring(page, 60).press("Enter")
    assert open_step(page) == "Step 60"
    chart = page.get_by_role("group", name="Loss by step")
    for key in ("ArrowRight", "+", "Enter"):
        chart.press(key)
    assert open_step(page) == "Step 61"
    assert "trainwreck inspect DIR --run 0 --step 61" in page.inner_text("#samples")


def test_dragging_zooms(show):
    page = show(recorded_run())
    x, y = centre(ring(page, SPIKE))
    page.mouse.move(x - 40, y + 60)
    page.mouse.down()
    page.mouse.move(x + 40, y + 60)
    page.mouse.up()
    assert page.locator(".spike").count() == 1
    page.get_by_role("button", name="Show all steps").click()
    assert page.locator(".spike").count() == 3


def test_users_text_is_shown_as_text(show):
    run = recorded_run(layers=1)
    run = replace(run, layer_gradients=replace(run.layer_gradients, layers=("<!--<script>",)))
    page = show(
        run,
        run,
        label=JUNK,
        findings=[finding(step=SPIKE, message=JUNK, fix=f"`{JUNK}`", evidence={JUNK: JUNK})],
    )
    for selector in ("h1", ".finding", ".finding code", "#run", ".sample .text"):
        assert plain(JUNK) in page.locator(selector).first.text_content()
    assert "<!--<script>" in page.inner_text("#layers")
    assert page.evaluate("window.hacked") is None
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_a_finding_leads_to_its_run_and_step(show):
    findings = [finding(), finding(run=1, step=SPIKE)]
    page = show(recorded_run(spike=None), recorded_run(), findings=findings)
    assert ring(page, SPIKE).count() == 0
    page.get_by_role("button", name=f"Show step {SPIKE}").click()
    assert (page.input_value("#run"), open_step(page)) == ("1", f"Step {SPIKE}")
    page.select_option("#run", "0")
    assert ring(page, SPIKE).count() == 0


def test_a_log_shows_its_curves_and_non_finite_steps(show):
    loss = falling_loss(50_000)
    loss[40_000:] = np.nan
    page = show(Run({"loss": series(loss), "eval_loss": series(loss[::5000], every=5000)}))
    assert page.locator("[data-line]").count() == 2
    chart, band = page.locator("figure > svg").bounding_box(), page.locator(".nonfinite").first.bounding_box()
    assert band["width"] / chart["width"] == pytest.approx(0.19, abs=0.02)
    assert "A log holds no batches" in page.inner_text("#samples")


def test_curves_with_little_in_them_still_draw(show):
    curves = [[], [2.0], [0.0] * 9, [np.nan] * 9, [1e-300, np.inf, 1e300], [-1.0, 0.0, 1.0]]
    page = show(*(Run({"loss": series(values)}) for values in curves))
    for index in range(1, len(curves)):
        page.select_option("#run", str(index))
        page.get_by_role("button", name="log scale").click()
        assert page.locator(".dots[d^=M], .nonfinite").count() > 0


def test_a_recording_without_training_says_so(show):
    assert "no training was seen" in show().inner_text("#verdict")


def test_a_phone_needs_no_sideways_scrolling(show):
    page = show(recorded_run())
    page.set_viewport_size({"width": 380, "height": 700})
    page.wait_for_selector("figure > svg[width^='3']")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
