import pytest

from cortex.lib.metrics.statsd import StatsdWriter, connect

DATADOG = {"DD_ENV": "a b", "DD_SERVICE": "s", "DD_VERSION": "1", "DD_ENTITY_ID": "pod-1"}
ORIGIN = {"DD_EXTERNAL_ENV": "it-false,cn-api,pu-75a2"}


@pytest.mark.parametrize("tags", [[], ["APIName:a|b"]])
@pytest.mark.parametrize("environment", [{}, DATADOG, ORIGIN, DATADOG | ORIGIN])
def test_lines_are_those_that_datadogs_client_sends(statsd, monkeypatch, environment, tags):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    address = ("127.0.0.1", statsd.port)
    writer = StatsdWriter(address, [tags], status="S", latency="L", prediction="P", code_tag="Code")
    writer.requests({200: 1}, [0.001125])
    writer.predicted_class("a,b", rows=2, requests=1)
    writer.predicted_value(0.5)
    writer.flush()

    client = connect(*address)
    client.increment("S", tags=[*tags, "Code:2XX"])
    client.histogram("L", 1.125, tags=tags)
    client.increment("P", 2, tags=[*tags, "Class:a,b"])
    client.histogram("P", 0.5, tags=tags)

    statsd.expect("P", 4)
    assert statsd.lines[:4] == statsd.lines[4:]
    assert all(("|e:" in line) == ("DD_EXTERNAL_ENV" in environment) for line in statsd.lines)
