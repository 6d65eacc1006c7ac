"""The page in Chromium, with the network off."""

import os
import shutil
from contextlib import contextmanager

import pytest

pytestmark = pytest.mark.slow

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
# For each chart: its title, the marks that take up room in it, and its height on the screen.
DRAWN = """figures => figures.map(figure => [
    figure.querySelector("figcaption").textContent,
    [...figure.querySelectorAll(".cartesianlayer :is(.js-line, path.point, .point path, image)")]
        .filter(mark => mark.getBBox().width + mark.getBBox().height > 0).length,
    figure.getBoundingClientRect().height,
])"""
OVERLAPS = """axes => axes.filter(axis => {
    const boxes = [...axis.querySelectorAll("text")].map(text => text.getBoundingClientRect());
    return boxes.some((a, i) => boxes.slice(i + 1).some(b =>
        a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom));
}).map(axis => axis.textContent)"""


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("No Chromium is on the PATH.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )


@contextmanager
def visit(browser, path):
    """Fails on any request but the one for the file, and on whatever the console complains of."""
    faults = []

    def requested(request):
        if request.url != path.as_uri() and not request.url.startswith(("data:", "blob:")):
            faults.append(request.url)

    with browser.new_context(offline=True, viewport={"width": 1100, "height": 900}) as context:
        context.set_default_timeout(90_000)
        page = context.new_page()
        page.on("request", requested)
        page.on("console", lambda m: m.type in ("error", "warning") and faults.append(m.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        yield page
    assert faults == []


def check_readable(page):
    drawn = page.eval_on_selector_all("figure", DRAWN)
    assert len(drawn) >= 15
    assert [title for title, marks, height in drawn if not marks or not 150 < height < 500] == []
    assert page.eval_on_selector_all(".xaxislayer-above, .yaxislayer-above", OVERLAPS) == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("document.body.scrollHeight") < 15_000
    assert page.locator("h1").bounding_box()["y"] < 150
    assert page.locator("header").bounding_box()["height"] == 900  # A board's screen fits.


def hovered(page, mark):
    mark.scroll_into_view_if_needed()
    box = mark.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.45, box["y"] + min(box["height"] / 2, 10), steps=3)
    return mark.locator("xpath=ancestor::figure").locator(".hovertext").text_content()


def test_four_clients_are_readable_and_their_names_stay_text(browser, stored):
    with visit(browser, stored.report().path) as page:
        check_readable(page)
        assert (
            page.locator("main :is(b, i, img), tspan[style*=bold], tspan[style*=ital]").count() == 0
        )
        gains = page.locator("figure").first
        assert set(stored.names) < set(gains.locator(".ytick text").all_text_contents())
        assert {*stored.names, stored.word} < set(page.locator(".legendtext").all_text_contents())
        assert set(stored.names) < set(page.locator("td").all_text_contents())

        cells = page.locator("figure", has_text="Label map").locator(".hm image")
        assert hovered(page, cells).startswith(stored.names[0] + "well")
        blends = page.locator("figure", has_text="Each client's blend").locator(".point path")
        assert hovered(page, blends.first).startswith(tuple(stored.logs))

        dot = page.locator("figure", has_text="By class").locator(".scatterlayer .point").first
        last = dot.get_attribute("transform")
        assert page.locator(".slider output").text_content() == "Round 6"
        page.get_by_role("slider").press("Home")
        assert page.locator(".slider output").text_content() == "Round 1"
        assert dot.get_attribute("transform") != last

        page.emulate_media(media="print")
        assert not page.locator("nav").is_visible() and page.pdf().startswith(b"%PDF")


def test_ten_thousand_clients_are_readable_paged_and_searchable(browser, crowd):
    with visit(browser, crowd.path) as page:
        check_readable(page)
        records = page.locator(".paged").last
        place, names = records.locator("output"), records.locator("td:first-child")
        first = names.all_text_contents()
        assert place.text_content() == "1 to 25 of 10,000"
        records.get_by_text("Next").click()
        assert place.text_content() == "26 to 50 of 10,000"
        assert not set(first) & set(names.all_text_contents())

        records.get_by_role("searchbox").fill("<B>=1")
        assert names.all_text_contents() == ["<b>=1+1"] and records.locator("b").count() == 0
        records.get_by_role("searchbox").fill("nobody")
        assert place.text_content() == "None found"
