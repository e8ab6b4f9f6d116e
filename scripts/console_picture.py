"""Writes docs/console.png: the iris example's console, with some traffic in other units."""

import math
import sys
import tempfile
import time
from pathlib import Path

from sklearn.datasets import load_iris

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.browser import chromium
from tests.support.server import ROOT, Server

NAMES = ("sepal_length", "sepal_width", "petal_length", "petal_width")
SECONDS = 24


def send_traffic(server):
    flowers = [dict(zip(NAMES, row, strict=True)) for row in load_iris().data.tolist()]
    began, count = time.monotonic(), 0
    while (elapsed := time.monotonic() - began) < SECONDS:
        count += 1
        flower = flowers[count * 7 % 150]
        in_millimetres = flower | {"sepal_width": 10 * flower["sepal_width"]}
        server.post(json={} if count % 97 == 0 else in_millimetres if count % 3 == 0 else flower)
        time.sleep(0.012 + 0.01 * math.sin(elapsed / 2.5))


def main():
    with tempfile.TemporaryDirectory() as state, chromium() as browser:
        flags = ["--port=0", "--workers=2", f"--state-dir={state}", "--log-format=text"]
        with Server([ROOT / "examples/iris", *flags], {}) as server:
            page = browser.new_page(viewport={"width": 1200, "height": 600})
            page.goto(f"http://127.0.0.1:{server.ready().port}/console")
            send_traffic(server)
            page.get_by_role("button", name="Send").click()
            page.get_by_text("there and back").wait_for()
            page.screenshot(path=ROOT / "docs/console.png", full_page=True)
            server.stop()


if __name__ == "__main__":
    main()
