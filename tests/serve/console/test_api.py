from cortex.serve.console.page import PAGE_ROUTES
from tests.support.server import CORTEX, ROOT

DATA = ("/console/api", "/console/jobs", "/console/jobs/" + "0" * 20, "/console/other.js")


def test_only_the_empty_page_needs_no_key(engine, serve):
    server = serve(ROOT / "examples/iris", env={"CORTEX_API_KEYS": "k"})
    files = {path.name for path in (ROOT / "cortex/serve/console/static").iterdir()}
    assert {name for name, _ in PAGE_ROUTES.values()} == files
    for route in PAGE_ROUTES:
        reply = server.request("GET", route)
        assert (
            reply.status_code == 200
            and "default-src 'none'" in reply.headers["Content-Security-Policy"]
        )
        assert server.request("HEAD", route).status_code == 200
    assert {server.status(route) for route in DATA} == {401}
    assert (
        server.post("/console").status_code == server.post("/console/snippets").status_code == 401
    )
    assert server.request("GET", "/console", headers={"Host": "other.example"}).status_code == 403
    with_key = {"headers": {"X-API-Key": "k"}}
    assert [server.request("GET", x, **with_key).status_code for x in DATA] == [200, 200, 404, 404]
    assert server.post("/console/snippets", data="[", **with_key).status_code == 400
    assert server.post("/console/snippets", data=" " * 300_000, **with_key).status_code == 413


def test_console_can_be_turned_off_and_gives_way_to_an_endpoint(serve, scripted):
    folder = scripted("console: false")
    server = serve(folder)
    assert {server.status(route) for route in ("/console", *DATA)} == {404}
    (folder.folder / "cortex.yaml").write_text(
        "predictor: {path: predictor.py}\nendpoint: /console"
    )
    server = serve(folder, env={"CORTEX_API_KEYS": "k"})
    assert server.status("/console") == 401
    assert server.post("/console", json={}, headers={"X-API-Key": "k"}).json()["mark"] == "first"


def test_job_from_the_command_line_is_listed_without_its_rows(serve, launch, tmp_path):
    rows = (ROOT / "examples/batch/flowers.csv").read_text() + "secret,1,2,3,\n"
    (tmp_path / "rows.csv").write_text(rows)
    places = f"--input={tmp_path}/rows.csv", f"--output={tmp_path}/out"
    assert launch(ROOT / "examples/iris", *places, command=(CORTEX, "job", "submit")).wait() == 1
    server = serve(ROOT / "examples/iris")
    (job,) = server.request("GET", "/console/jobs").json()
    assert job["rows"] == {"total": 5, "succeeded": 4, "failed": 1}
    failures = server.request("GET", f"/console/jobs/{job['job_id']}").json()
    assert failures == [{"row": 4, "error": 'field "petal_width": expected float, got null'}]
