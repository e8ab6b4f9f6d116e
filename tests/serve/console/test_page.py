"""The console in a real browser. SCREENSHOTS names a folder for a picture of each page."""

import csv
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support import models, publishing
from tests.support.browser import chromium
from tests.support.server import ROOT, reply_on

MARKUP = '<img src=x onerror="window.owned=1">"\\n&amp;'
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser or pytest.skip("needs Chromium: run `make browser`")


@pytest.fixture
def visit(browser, request):
    """Every page must load only from its server, throw nothing, and fit its window."""
    pages, faults = [], []
    with ExitStack() as stack:

        def visit(server, path="/console", **options):
            root = f"http://127.0.0.1:{server.port}/"
            context = browser.new_context(
                permissions=["clipboard-read", "clipboard-write"], **options
            )
            pages.append(page := stack.enter_context(context).new_page())
            page.on("pageerror", faults.append)
            page.on("console", lambda x: "Content Security" in x.text and faults.append(x.text))
            page.on("request", lambda x: root in x.url or faults.append(x.url))
            page.goto(root + path[1:])
            return page

        yield visit
        for at, page in enumerate(pages):
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=f"{folder}/{request.node.name}-{at}.png", full_page=True)
            assert page.evaluate("window.owned ?? document.querySelector('img[src=x]')") is None
            assert (
                page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
            )
    assert not faults


def send(page, body=None):
    expect(page.locator("#health")).to_have_text("ready")
    if body is not None:
        page.get_by_label("Body, as JSON").fill(body)
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#outcome")).to_contain_text("there and back")
    return page.locator("#reply").text_content()


def run_snippet(page, name, env=None, cwd=None):
    page.get_by_role("tab", name=name).click()
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#copied")).to_have_text("Copied")
    text = page.evaluate("navigator.clipboard.readText()")
    command = [sys.executable if name == "Python" else "sh", "-c", text]
    return subprocess.check_output(command, text=True, env=os.environ | (env or {}), cwd=cwd)


def test_example_is_sent_by_keyboard_and_every_snippet_works(serve, visit):
    server = serve(ROOT / "examples/iris", env={"CORTEX_API_KEYS": "sésame,second"})
    page = visit(server, "/console/")
    expect(page.get_by_label("API key")).to_be_focused()
    assert "iris" not in page.content()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    page.keyboard.type("sésame\n")
    expect(page.get_by_label("Body, as JSON")).to_be_focused()
    page.keyboard.press("Control+Enter")
    expect(page.locator("#reply")).to_contain_text('"species": "setosa"')
    for stage in ("decode", "queue", "predictor", "model", "encode"):
        expect(page.locator("#stages")).to_contain_text(stage)
    expect(page.locator("#models")).to_contain_text("version 1: serving")
    expect(page.get_by_role("row", name="measurements")).to_contain_text("float32[any, 4]")

    while page.evaluate("document.activeElement.role") != "tab":
        page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("tab", name="Python", selected=True)).to_be_focused()
    names = page.get_by_role("tab").all_text_contents()
    assert names == ["curl", "Python", "TF Serving", "V2", "Seldon"]
    for name in names:
        assert "setosa" in run_snippet(page, name, {"API_KEY": "second"}), name
        assert "sésame" not in page.content()
    with page.expect_download() as download:
        page.get_by_role("link", name="OpenAPI").click()
    assert "Flower" in download.value.path().read_text()
    page.get_by_role("button", name="Forget the key").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_plots_add_up_all_workers_and_go_on_while_the_queue_is_full(serve, visit, scripted):
    folder = scripted("tracker: {model_type: classification, key: label}\nlimits: {max_queue: 2}")
    server = serve(folder, "--workers=2")
    page = visit(server, color_scheme="dark")
    expect(page.locator("#workers")).to_have_text("2 workers")
    expect(page.locator("#totals")).to_have_text("0 in all, 0 failed")
    expect(page.locator("#classes")).to_have_text("No prediction has been tracked yet.")
    assert len({server.predict({"label": x})["pid"] for x in [MARKUP] * 3 + ["b"] * 9}) == 2
    server.post(data="{")
    expect(page.locator("#totals")).to_have_text("13 in all, 1 failed")
    expect(page.locator("#statuses")).to_contain_text("200: 12400: 1")
    expect(page.locator("#classes")).to_contain_text(f"b9 (75%){MARKUP}3 (25%)")
    for title in ("Requests a second", "Latency", "Errors a second"):
        assert (
            page.locator("figure", has_text=title).locator("small").text_content()[-6:] != "peak 0"
        )
    expect(page.locator("figcaption", has_text="Requests a second")).to_have_text(
        "Requests a second 0"
    )
    expect(page.locator("figcaption", has_text="Latency")).to_contain_text(re.compile(r"mean \d"))
    expect(page.locator("b.series-clientErrors")).not_to_have_text("4xx ≤ 0")
    expect(page.locator("b.series-clientErrors")).to_have_css("color", "rgb(238, 188, 94)")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(16, 19, 24)"

    with ExitStack() as stack:
        callers = [stack.enter_context(server.send({"wait": n})) for n in range(20)]
        expect(page.locator("figcaption", has_text="Queue depth")).to_have_text("Queue depth 4")
        expect(page.locator("#health")).to_contain_text("full")
        folder.open_latch()
        assert {reply_on(each).status for each in callers} == {200, 503}
    expect(page.locator("#health")).to_have_text("ready")
    server.stop()
    expect(page.locator("#health")).to_have_text("no answer")
    page.get_by_label("Body, as JSON").fill("{}")
    expect(page.get_by_role("button", name="Copy")).to_be_disabled()


def test_reply_is_shown_as_it_came_on_a_phone(serve, visit, project, tmp_path):
    predictor = """
        import cortex
        from starlette.responses import HTMLResponse

        class PythonPredictor:
            def predict(self, payload):
                if isinstance(payload, bytes):
                    return len(payload)
                if "upload" in payload:
                    return payload["upload"].filename, payload["upload"].content_type
                if "page" in payload:
                    return HTMLResponse(payload["page"])
                if "refuse" in payload:
                    raise cortex.HTTPError(422, payload["refuse"])
                return payload
    """
    page = visit(serve(project("predictor: {path: predictor.py}", predictor)), **PHONE)
    large = '{"id": 9007199254740993, "it\'s": "$(x) \\u00e9"}'
    assert json.loads(send(page, large)) == json.loads(large)
    expect(page.locator("#snippet")).to_contain_text("9007199254740993")
    for name in ("curl", "Python"):
        assert json.loads(run_snippet(page, name)) == json.loads(large)
    assert send(page, json.dumps({"page": MARKUP})) == MARKUP

    long = json.dumps({"text": "a" * 40_000})
    page.get_by_label("Body, as JSON").fill(long)
    expect(page.locator("#snippet")).to_contain_text("# First save the request as request.json")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save request.json").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    assert json.loads(run_snippet(page, "Python", cwd=tmp_path)) == json.loads(long)

    (file := tmp_path / "my; file's.png").write_bytes(b"\xff" * 7)
    page.get_by_label("Or a file").set_input_files(file)
    assert send(page) == "7"
    expect(page.locator("#snippet")).to_contain_text("data=open")
    assert [run_snippet(page, x, cwd=tmp_path).strip() for x in ("curl", "Python")] == ["7", "7"]
    page.get_by_label("Form field").fill("upload")
    assert json.loads(send(page)) == [file.name, "image/png"]
    assert page.get_by_role("tab").all_text_contents() == ["curl", "Python"]
    expect(page.locator("#snippet")).to_contain_text('files={"upload"')
    for name in ("curl", "Python"):
        assert json.loads(run_snippet(page, name, cwd=tmp_path)) == [file.name, "image/png"]
    page.get_by_role("button", name="Remove the file").click()

    send(page, json.dumps({"refuse": MARKUP * 9}))
    expect(page.locator("#error.bad")).to_have_text(MARKUP * 9)
    expect(page.locator("#reply")).to_be_hidden()
    expect(page.locator("#outcome .pill")).to_have_text("422")


def test_rollouts_verdict_and_a_failed_version_are_shown(serve, visit, project):
    spec = publishing.spec(top="rollout: {mode: shadow, share: 1, min_requests: 2}")
    folder = project(spec, files=publishing.inside("m/1", publishing.version(2)))
    server = serve(folder, "--workers=2")
    page = visit(server)
    publishing.publish(folder / "m/2", {MARKUP.replace("\\", ""): "no model"})
    expect(page.locator("#models")).to_contain_text("version 2: failed")
    expect(page.locator("#models .bad").last).to_contain_text("<img src=x")
    expect(page.locator("#models p.bad")).to_have_text(re.compile(r"^version 2\b(?!.*<path>)"))
    publishing.publish(folder / "m/3", publishing.version(3))
    expect(page.locator(".verdict")).to_contain_text("Version 3, as a shadow of version 1running")
    expect(page.locator(".verdict")).to_contain_text("needs 2 requests, with 99% agreement")
    assert [json.loads(send(page, f"[{x}]")) for x in (1, 2)] == [{"y": [2]}, {"y": [4]}]
    expect(page.locator(".verdict")).to_contain_text("rejected")
    expect(page.locator(".verdict")).to_contain_text("They agreed on 0% of 2 requests.")


def test_stream_is_followed_and_its_failure_is_named(serve, visit, project, engine):
    predictor = """
        from starlette.responses import StreamingResponse

        class PythonPredictor:
            def predict(self, payload):
                if payload == "untyped":
                    return StreamingResponse(iter(["no ", "type"]))
                return self.lines(payload)

            def lines(self, payload):
                yield from range(60)
                if payload == "fail":
                    open("latch").read()
                    raise ValueError("secret")
    """
    folder = project("predictor: {path: predictor.py}", predictor)
    os.mkfifo(folder / "latch")
    page = visit(server := serve(folder))
    page.get_by_label("Body, as JSON").fill('"fail"')
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#reply")).to_contain_text("59")
    expect(page.locator("#outcome")).to_have_text("200 streaming…")
    assert page.locator("#reply").evaluate("x => x.scrollHeight - x.scrollTop - x.clientHeight") < 2
    (folder / "latch").write_text("")
    expect(page.locator("#error")).to_contain_text("The stream broke off: the predictor failed")
    expect(page.locator("#outcome .pill.bad")).to_have_text("failed")
    server.until('cortex_requests_total{code="500"}', 1)

    assert send(page, '"untyped"') == "no type"
    assert send(page, "1").split() == list(map(str, range(60)))
    expect(page.locator("#snippet")).to_contain_text("--data-raw 1")
    assert page.get_by_role("tab").all_text_contents() == ["curl", "Python"]
    for name in ("curl", "Python"):
        assert run_snippet(page, name).split() == list(map(str, range(60)))


def test_versions_are_changed_behind_the_admin_key(serve, visit, project):
    files = {f"m/{n}/model.onnx": models.times(n) for n in (1, 2, 4)} | {"m/3/model.onnx": "broken"}
    folder = project(publishing.spec(), files=files)
    page = visit(server := serve(folder, env=publishing.WITH_ADMIN))
    outcome, roll_back = (
        page.locator("#admin-outcome"),
        page.get_by_role("button", name="Roll back"),
    )
    page.get_by_label("admin key").fill("wrong")
    page.get_by_role("button", name="Unlock").click()
    expect(outcome).to_have_text("the key is wrong")
    expect(roll_back).to_have_count(0)
    page.get_by_label("admin key").fill("root")
    page.keyboard.press("Enter")
    roll_back.click()
    expect(outcome).to_contain_text("version 3 cannot serve")
    expect(page.locator("#models p.quiet").first).to_contain_text("version 3")  # as 4 serves
    roll_back.dblclick()
    expect(page.locator("#models")).to_contain_text("version 2: serving, pinned")
    page.get_by_label("Version of m to pin").select_option("1")
    page.get_by_role("button", name="Pin", exact=True).click()
    expect(outcome).to_contain_text("Version 1 of m serves")
    page.get_by_role("button", name="Unpin").click()
    expect(outcome).to_have_text("Version 4 of m serves.")

    page.get_by_role("button", name="Send").dblclick(delay=100)
    expect(page.locator("#outcome")).to_contain_text("version 4")
    assert server.metrics()['cortex_requests_total{code="200"}'] == 1


def test_drift_is_two_histograms_and_names_stay_whole_on_a_phone(serve, visit):
    server = serve(ROOT / "examples/iris")
    page = visit(server, **PHONE)
    expect(page.locator("#drift")).to_contain_text("too few requests")
    for row in list(csv.DictReader((ROOT / "examples/iris/reference.csv").read_text().split())):
        flower = {name: float(cell) for name, cell in row.items() if name != "species"}
        server.predict(flower | {"sepal_width": 10 * flower["sepal_width"]})
    expect(page.locator("#drift")).to_contain_text("the last 150 rows")
    figure = page.locator("figure.drifted", has_text="sepal_width")
    reference, recent = (
        figure.locator(f".{x}").last.bounding_box() for x in ("reference", "recent")
    )
    assert reference["x"] == recent["x"] and recent["height"] > 50 > reference["height"]
    expect(page.locator("figure:not(.drifted)", has_text="sepal_length")).to_contain_text("0.00")
    for name in page.locator("#models code").all():
        assert name.evaluate("x => x.getClientRects().length") == 1


def test_model_and_version_are_chosen(serve, visit, project):
    paths = "paths: [{name: a, path: a}, {name: b, path: b}], versions: all"
    files = {
        f"{x}/model.onnx": publishing.version(n)["model.onnx"]
        for n, x in enumerate(["a/1", "b/1", "b/2"], 1)
    }
    page = visit(serve(project(publishing.spec(paths), files=files)))
    assert json.loads(send(page)) == {"y": [0]}
    page.get_by_role("combobox", name="Model").select_option("b")
    assert json.loads(send(page, "[1]")) == {"y": [3]}
    page.get_by_role("combobox", name="Version").select_option("1")
    assert json.loads(send(page)) == {"y": [2]}
    expect(page.locator("#snippet")).to_contain_text("model=b&version=1")
    for name in page.get_by_role("tab").all_text_contents():
        assert "[2.0]" in run_snippet(page, name), name


def test_job_is_submitted_and_its_failures_are_shown(serve, visit, project):
    predictor = """
        class PythonPredictor:
            def predict(self, payload):
                return [int(row) for row in payload]
    """
    page = visit(serve(project("kind: BatchAPI\npredictor: {path: predictor.py}", predictor)))
    job = {"workers": 1, "item_list": {"items": [1, MARKUP[:36], 3]}}
    id = json.loads(send(page, json.dumps(job)))["job_id"]
    expect(page.locator("#jobs")).to_contain_text(f"{id}completed with failures")
    expect(page.locator("#jobs")).to_contain_text("2 of 3 rows succeeded, 1 failed")
    page.get_by_text("Failed rows").press("Enter")
    expect(page.locator("#jobs tbody")).to_contain_text("1ValueError: ")
    expect(page.locator("#jobs tbody")).to_contain_text(MARKUP[:36])


def test_async_request_is_followed_to_its_result(serve, visit, project):
    page = visit(
        serve(
            project(
                publishing.spec(top="kind: AsyncAPI"),
                files=publishing.inside("m", publishing.version(2)),
            )
        )
    )
    send(page, "[4]")
    expect(page.locator("#reply")).to_contain_text('"y": [8.0]')
    expect(page.locator("#async")).to_contain_text("1 answered, 0 failed")


def test_each_of_several_apis_has_its_page(visit, serve, tmp_path):
    files = {"double.onnx": models.times(2), "triple.onnx": models.times(3)}
    models.write_files(tmp_path, files)
    page = visit(serve(*(tmp_path / name for name in files)))
    expect(page.locator("#name")).to_have_text("double")
    page.get_by_role("link", name="triple").click()
    expect(page.locator("#name")).to_have_text("triple")
    assert json.loads(send(page, "[2]")) == {"y": [6]}
    assert json.loads(run_snippet(page, "curl")) == {"y": [6]}
