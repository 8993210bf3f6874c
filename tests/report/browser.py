"""Headless Chromium, driven over a pair of pipes by its DevTools protocol."""

import json
import os
import select
import subprocess
from pathlib import Path

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --remote-debugging-pipe"
)


class Browser:
    def __init__(self, program, profile):
        flags = [*_FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # It reads descriptor 3 and writes 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.unread, self.events, self.session = b"", [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def close(self):
        self.process.stdin.close()
        self.process.wait(60)
        self.process.stdout.close()

    def call(self, method, **parameters):
        message = {"id": 1, "method": method, "params": parameters, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while "id" not in (reply := self._receive()):
            pass
        return reply["result"]

    def _receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], 240)[0], "Chromium does not answer"
            more = self.process.stdout.read(1 << 20)
            assert more, "Chromium has gone"
            self.unread += more
        text, _, self.unread = self.unread.partition(b"\0")
        self.events.append(message := json.loads(text))
        return message

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path, width):
        self.resize(width, 800)
        self.events.clear()
        self.call("Page.navigate", url=Path(path).absolute().as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def evaluate(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"]["value"]
