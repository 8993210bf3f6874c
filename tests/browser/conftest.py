import json
import time

import pytest

from tests.report.conftest import browser  # noqa: F401

_SETTLED = 0.35  # seconds, after which the page takes an answer to a new question
_CODES = {"Enter": 13, "Escape": 27, "Tab": 9}
_CENTRE = """node => {
  node.scrollIntoView({block: "center"});
  const box = node.getBoundingClientRect();
  return [box.x + box.width / 2, box.y + box.height / 2];
}"""
_OVERFLOW = """[document.documentElement, ...document.querySelectorAll("body *")].filter(node => {
  const box = node.getBoundingClientRect();
  return box.width && !node.closest("#rename") && (box.left < 0 || box.right > innerWidth + 0.5)
    || node.matches("html, button:not(#rename)") && node.scrollWidth > node.clientWidth;
}).map(node => node.outerHTML.slice(0, 80))"""


class Tab:
    """The labelling page, used through real key presses and clicks."""

    def __init__(self, browser):  # noqa: F811
        self.browser, self.value = browser, browser.evaluate

    def open(self, url, name=None, size=(1280, 800)):
        self.browser.resize(*size)
        self.browser.events.clear()
        self.browser.call("Page.navigate", url=url)
        while not self.browser.seen("Page.loadEventFired"):
            self.browser._receive()
        if name:
            self.until("Who is labelling?")
            self.type(name)
            self.press("Enter")
            self.until("yours")

    def text(self, selector="body"):
        return self.value(f"document.querySelector({json.dumps(selector)}).innerText")

    def responses(self):
        return self.value("[...document.querySelectorAll('#responses .text')].map(x => x.textContent)")

    def until(self, words, gone=False):
        deadline = time.monotonic() + 60
        while (words in (found := self.text())) == gone:
            assert time.monotonic() < deadline, found
            time.sleep(0.02)
        time.sleep(_SETTLED)

    def type(self, text):
        self.browser.call("Input.insertText", text=text)

    def press(self, key, **more):
        event = {"key": key, "windowsVirtualKeyCode": _CODES.get(key, 0), **more}
        text = {"text": "\r" if key == "Enter" else key} if key == "Enter" or len(key) == 1 else {}
        self.browser.call("Input.dispatchKeyEvent", type="keyDown", **event, **text)
        self.browser.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def click(self, selector, count=1):
        """`count` is 2 for the second half of a double click."""
        x, y = self.value(f"({_CENTRE})(document.querySelector({json.dumps(selector)}))")
        for kind in ("mousePressed", "mouseReleased"):
            self.browser.call(
                "Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=count
            )

    def overflowing(self):
        return self.value(_OVERFLOW)


@pytest.fixture
def tab(browser):  # noqa: F811
    yield (tab := Tab(browser))
    assert browser.seen("Runtime.exceptionThrown") == []
    browser.call("Runtime.evaluate", expression="localStorage.clear(); sessionStorage.clear()")
    tab.open("about:blank")


@pytest.fixture(scope="session", autouse=True)
def _report_exceptions(browser):  # noqa: F811
    browser.call("Runtime.enable")
