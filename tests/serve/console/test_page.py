"""The console in a real browser. SCREENSHOTS names a folder for a picture of each page."""

import json
import os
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
    assert len({server.predict({"label": x})["pid"] for x in [MARKUP] * 3 + ["b"] * 9}) == 2
    server.post(data="{")
    expect(page.locator("#totals")).to_have_text("13 in all, 1 failed")
    expect(page.locator("#classes")).to_contain_text(f"b9 (75%){MARKUP}3 (25%)")
    for title in ("Requests a second", "Latency", "Errors a second"):
        assert (
            page.locator("figure", has_text=title).locator("small").text_content()[-6:] != "peak 0"
        )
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


def test_reply_is_shown_as_it_came_on_a_phone(serve, visit, project, tmp_path):
    predictor = """
        import cortex
        from starlette.responses import HTMLResponse

        class PythonPredictor:
            def predict(self, payload):
                if isinstance(payload, bytes):
                    return len(payload)
                if "upload" in payload:
                    return payload["upload"].filename
                if "stream" in payload:
                    return (each for each in payload["stream"])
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
    assert send(page, '{"stream": [1, "a"]}') == '1\n"a"\n'
    assert send(page, json.dumps({"page": MARKUP})) == MARKUP

    (file := tmp_path / "my; file's.bin").write_bytes(b"\xff" * 7)
    page.get_by_label("Or a file").set_input_files(file)
    assert send(page) == "7"
    expect(page.locator("#snippet")).to_contain_text("data=open")
    assert [run_snippet(page, x, cwd=tmp_path).strip() for x in ("curl", "Python")] == ["7", "7"]
    page.get_by_label("Form field").fill("upload")
    assert json.loads(send(page)) == file.name
    expect(page.locator("#snippet")).to_contain_text('files={"upload"')
    assert {json.loads(run_snippet(page, x, cwd=tmp_path)) for x in ("curl", "Python")} == {
        file.name
    }
    page.get_by_role("button", name="Remove the file").click()

    assert json.loads(send(page, json.dumps({"refuse": MARKUP * 9}))) == {"error": MARKUP * 9}
    expect(page.locator("#outcome .pill")).to_have_text("422")


def test_rollouts_verdict_and_a_failed_version_are_shown(serve, visit, project):
    spec = publishing.spec(top="rollout: {mode: shadow, share: 1, min_requests: 2}")
    folder = project(spec, files=publishing.inside("m/1", publishing.version(2)))
    server = serve(folder, "--workers=2")
    page = visit(server)
    publishing.publish(folder / "m/2", {MARKUP.replace("\\", ""): "no model"})
    expect(page.locator("#models")).to_contain_text("version 2: failed")
    expect(page.locator("#models .bad").last).to_contain_text("<img src=x")
    publishing.publish(folder / "m/3", publishing.version(3))
    expect(page.locator(".verdict")).to_contain_text("Version 3, as a shadow of version 1running")
    assert [json.loads(send(page, f"[{x}]")) for x in (1, 2)] == [{"y": [2]}, {"y": [4]}]
    expect(page.locator(".verdict")).to_contain_text("rejected")
    expect(page.locator(".verdict")).to_contain_text("They agreed on 0% of 2 requests.")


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
