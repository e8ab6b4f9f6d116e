"""What is Waitress's alone. The tests that use the `engine` fixture cover the rest."""

COUNTING = """
    import flask

    class PythonPredictor:
        def __init__(self):
            self.statuses = []
            flask.request_finished.connect(self.finished)

        def finished(self, app, response):
            self.statuses.append(response.request.reply.status)

        def predict(self, payload):
            return (x for x in payload) if type(payload) is list else 1 / payload and self.statuses
"""


def test_every_prediction_leaves_through_flask(project, serve):
    server = serve(project("predictor: {path: predictor.py}", COUNTING))
    for body in ("1", "0", "[1]", "{"):
        server.post(data=body, headers={"Content-Type": "application/json"})
    assert server.predict(1) == [200, 500, 200, 400]


def test_options_for_a_proxy_a_prefix_and_headers_hold(project, serve):
    predictor = "class PythonPredictor:\n  def predict(self, headers): return dict(headers)"
    options = {"url_prefix": "/api", "clear_untrusted_proxy_headers": True}
    config = {f"waitress_{x}": y for x, y in (options | {"max_request_header_size": 2**18}).items()}
    server = serve(project(f"predictor: {{path: predictor.py, config: {config}}}", predictor))
    sent = {"X-Forwarded-For": "192.0.2.1", "X-Name": "a" * 70_000, "x_id": "b"}
    seen = server.post("/api/predict", headers=sent).json()
    assert [seen.get(name.lower()) for name in sent] == [None, "a" * 70_000, "b"]
    assert server.post("/api").status_code == 200
