import os
import shutil

import pytest

from tests.report.browser import Browser

# Whatever sticks out of the window without being in a box that scrolls, and chart labels that collide.
_FAULTS = """(() => {
  document.querySelectorAll("details").forEach(fold => fold.open = true);
  const box = node => node.getBoundingClientRect(), faults = [];
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  for (const node of document.querySelectorAll("main *:not(.scroll *)"))
    if (box(node).width && (box(node).left < 0 || box(node).right > innerWidth)) faults.push(node.outerHTML);
  for (const chart of document.querySelectorAll(".plot, .scale .track")) {
    const labels = [...chart.querySelectorAll("text, span")];
    labels.forEach((one, n) => labels.slice(0, n).forEach(other => {
      const a = box(one), b = box(other);
      if (a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom)
        faults.push(`${one.textContent} meets ${other.textContent}`);
    }));
  }
  return faults;
})()"""


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("PLAYOUT_REQUIRE_CHROMIUM") else pytest.skip)(
            "chromium is not on PATH"
        )
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def view(browser):
    """Checks a page on a phone and on a laptop, and returns the text that a reader sees."""

    def view(path):
        for width in (390, 1280):
            browser.open(path, width)
            assert browser.evaluate(_FAULTS) == []
            asked = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
            assert len([url for url in asked if not url.startswith("data:")]) == 1  # the page itself
            assert browser.seen("Log.entryAdded") == []  # which is where bad SVG and blocked requests go
            assert browser.evaluate("document.querySelectorAll('script, img, iframe, a').length") == 0
        return browser.evaluate("document.body.innerText")

    return view
