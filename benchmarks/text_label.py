"""How soon the next question appears, with 20 simulated labellers on one `playout text label`.

distilgpt2 writes the questions meanwhile. A time runs from sending an answer, which goes to disk, until a
reply holds the next question. Chromium is one more labeller, timed from a key press until it has painted.
"""

import http.client
import json
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from _text import GPT2, QUERY, setting
from _timing import print_table

from tests.report.browser import Browser

LABELLERS, SECONDS, PACE = 20, 20, 5.0
SETTLE = 0.35  # seconds. The page ignores a press that comes sooner after a new question.
_TIMED_PRESS = """new Promise(done => {
  const start = performance.now(), painted = () => setTimeout(() => done((performance.now() - start) / 1000));
  new MutationObserver(() => requestAnimationFrame(painted)).observe(responses, {childList: true});
  document.dispatchEvent(new KeyboardEvent("keydown", {key: "1"}));
})"""


class Simulated:
    def __init__(self, url: str, name: str) -> None:
        self.path, self.name = urlsplit(url).path, name
        self.connection = http.client.HTTPConnection(urlsplit(url).netloc)
        self.next_question("visit")

    def next_question(self, action: str, **fields: object) -> None:
        while True:
            self.connection.request("POST", self.path + action, json.dumps({"name": self.name, **fields}))
            if question := json.load(self.connection.getresponse())["question"]:
                self.ticket = question["ticket"]
                return
            action, fields = "visit", {}
            time.sleep(0.5)  # as the page does

    def __call__(self) -> float:
        start = time.perf_counter()
        self.next_question("answer", ticket=self.ticket, verdict="best", place=0)
        return time.perf_counter() - start


def in_chromium(browser: Browser, url: str) -> Callable[[], float]:
    def run(script: str) -> float:
        return browser.call("Runtime.evaluate", expression=script, awaitPromise=True)["result"].get("value")

    browser.call("Page.navigate", url=url)
    while not run("document.querySelector('#responses li') !== null"):
        run("document.querySelector('#name').value = 'Chromium'; welcome.hidden || welcome.requestSubmit()")
        time.sleep(0.5)

    def press() -> float:
        seconds = run(_TIMED_PRESS)
        time.sleep(SETTLE)
        return seconds

    return press


def timed(labellers: list[Callable[[], float]], together: bool) -> list[list[float]]:
    start = time.monotonic()

    def work(number: int) -> list[float]:
        luck, times, due = random.Random(number), [], 0.0
        while (due := due + (PACE if together else luck.uniform(1, 2 * PACE - 1))) <= SECONDS:
            time.sleep(max(start + due - time.monotonic(), 0))
            times.append(labellers[number]())
        return times

    with ThreadPoolExecutor(len(labellers)) as pool:
        return list(pool.map(work, range(len(labellers))))


def row(case: str, seconds: list[float]) -> list[object]:
    return [case, len(seconds), *(f"{x:.0f}" for x in 1000 * np.percentile(seconds, [50, 95, 100]))]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        prompts, out, rows = setting(Path(name))["prompts"], Path(name, "labels.jsonl"), []
        command = f"text label {GPT2} --prompts {prompts} --query-length {QUERY} --out {out} --json".split()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-m", "playout", *command], **pipes) as server:
            browser = Browser(shutil.which("chromium"), Path(name, "profile"))
            try:
                url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
                labellers = [in_chromium(browser, url), *(Simulated(url, f"{n}") for n in range(LABELLERS))]
                for case, together in {
                    "Each every 1 to 9 s": False,
                    "All at one instant, every 5 s": True,
                }.items():
                    painted, *others = timed(labellers, together)
                    rows += [
                        row(case, [x for own in others for x in own]),
                        row("Chromium beside them", painted),
                    ]
            finally:
                browser.close()
                server.send_signal(signal.SIGINT)
            assert json.load(server.stdout)["labels"] == sum(each[1] for each in rows), "a label was lost"
        print_table(
            "The next question", ["Labellers", "Answers", "Median, ms", "95th percentile", "Slowest"], rows
        )
