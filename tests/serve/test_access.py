"""Who may do what."""

import pytest

from tests.support.server import reply_on

pytestmark = pytest.mark.usefixtures("engine")

KEYS = {"CORTEX_API_KEYS": "\ufeffsecret-one, secret-two ,\r\n", "CORTEX_ADMIN_KEY": "secret-root"}
PAGE = "https://app.example"


def test_key_beyond_ascii_works(scripted, serve):
    server = serve(scripted(), env={"CORTEX_API_KEYS": "twø"})
    assert server.post(json={}, headers={"X-API-Key": "twø".encode()}).ok


def test_all_but_probes_and_metrics_needs_a_key(scripted, serve):
    server = serve(scripted(f"cors: {{origins: ['{PAGE}']}}"), "--access-log", env=KEYS)
    for headers in (
        {"Authorization": "Bearer secret-one"},
        {"authorization": "bearer  secret-one"},
        {"X-API-Key": "secret-two"},
        {"Authorization": "Basic of-a-proxy", "X-API-Key": "secret-one"},
    ):
        assert server.post("/predict?debug=true", json={}, headers=headers).status_code == 200
    for key in (None, "", "secret-on", "secret-one,secret-two", "SECRET-ONE", "secret-root"):
        headers = {"X-API-Key": key, "Origin": PAGE}
        response = server.post("/predict?key=secret-one", json={"name": "x"}, headers=headers)
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert response.headers["Access-Control-Allow-Origin"] == PAGE
    open_paths = ["/healthz", "/readyz", "/metrics"]
    assert list(map(server.status, open_paths)) == [200] * 3
    assert {server.status(x) for x in ("/predict", "/", "/absent", "/metrics/x")} == {401}
    assert {server.post(path).status_code for path in open_paths} == {401}
    assert server.request("OPTIONS", "/predict").status_code == 204
    assert server.post(json={}, headers={"X-API-Key": "secret-one"}).json()["calls"] == []
    assert server.stop() == 0
    assert "POST /predict 401" in server.log
    assert "secret" not in server.log


@pytest.mark.parametrize(
    ("variable", "value"), [("CORTEX_API_KEYS", " ,"), ("CORTEX_ADMIN_KEY", "")]
)
def test_empty_keys_fail_the_start(scripted, refused, variable, value):
    assert f"{variable} is set but empty" in refused(scripted(), env={variable: value})


def test_admin_routes_need_their_own_key_and_no_other_sites_page(scripted, serve):
    def status(server, **headers):
        response = server.post("//admin/absent", headers=headers)
        assert "Access-Control-Allow-Origin" not in response.headers
        return response.status_code

    project, root = scripted("cors: {origins: ['*']}"), "Bearer secret-root"
    assert status(serve(project), Authorization=root) == 403
    server = serve(project, env=KEYS)
    assert status(server) == status(server, Authorization="Bearer secret-one") == 401
    assert status(server, Authorization=root, Origin=PAGE) == 403
    assert status(server, Authorization=root) == 404


def test_web_page_cannot_drive_a_server_on_loopback(scripted, serve):
    server = serve(scripted(f"cors: {{origins: ['{PAGE}']}}"), "--allow-host", "API.internal")
    own = f"127.0.0.1:{server.port}"
    for status, headers in [
        *(
            (200, {"Host": x})
            for x in ("LocalHost:1", "[::1]:8", "a.localhost", "api.internal.:80")
        ),
        *(
            (403, {"Host": x})
            for x in ("rebound.example", "127.0.0.1.example", "localhost.example", ":8888", ".")
        ),
        *((200, {"Origin": x}) for x in (f"http://{own}", PAGE.upper())),
        *((403, {"Origin": x}) for x in ("https://other.example", "null", "http://127.0.0.1:1")),
        (403, {"Origin": "http://rebound.example", "Host": "rebound.example"}),
    ]:
        assert server.post(json={"name": status}, headers=headers).status_code == status, headers
    assert set(server.predict({})["calls"]) == {200}
    rebound = {"Host": "rebound.example"}
    assert server.request("GET", "/metrics", headers=rebound).status_code == 403
    assert server.request("GET", "/healthz", headers=rebound).status_code == 200
    assert reply_on(server.send({})).status == 200  # with no Host at all


def test_cortex_project_allows_every_page_only_by_a_proxys_name(project, serve):
    spec = "- {name: a, kind: RealtimeAPI, predictor: {type: python, path: predictor.py}}"
    predictor = "class PythonPredictor:\n  def predict(self, payload): return 1"
    server = serve(project(spec, predictor), "--allow-host", "api.example")
    page = {"Origin": "https://other.example"}
    assert server.post(json=1, headers=page).status_code == 403
    for method in ("POST", "GET", "OPTIONS"):
        local = server.request(method, "/predict", json=1, headers=page)
        assert "Access-Control-Allow-Origin" not in local.headers
        proxied = server.request(method, "/predict", json=1, headers=page | {"Host": "api.example"})
        assert (proxied.ok, proxied.headers["Access-Control-Allow-Origin"]) == (True, "*")
    assert proxied.headers["Access-Control-Max-Age"] == "1728000"


def test_debug_lines_are_rate_limited(scripted, serve):
    server = serve(scripted())
    asked = 0
    while "too many requests ask for debug" not in server.log:
        assert "Server-Timing" in server.post("/predict?debug=true", json={}).headers
        assert (asked := asked + 1) < 2000
    server.stop()
    assert 20 <= server.log.count("payload:") < asked


def test_old_releases_failures_show_no_path_or_traceback(project, serve, tmp_path):
    predictor = """
        import traceback

        class PythonPredictor:
            def predict(self, payload):
                try:
                    open(payload)
                except OSError as error:
                    raise ValueError(f"{error}; 1/2 of a/b/c failed: {traceback.format_exc()}")
    """
    server = serve(project("- {name: a, predictor: {type: python, path: predictor.py}}", predictor))
    assert server.post(json=f"{tmp_path}/absent").text == (
        "prediction failed: error: predictor.py: predict: [Errno 2] No such file or directory: "
        "'<path>'; 1/2 of a/b/c failed: : runtime exception"
    )
    server.expect(f"{tmp_path}/absent")
