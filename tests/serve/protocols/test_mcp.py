"""Calls `/mcp` with the official client."""

import asyncio

import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client

from tests.support import models

SPEC = """
    apis:
    - {name: double, description: Doubles numbers., predictor: {models: {path: m.onnx}}}
    - {name: age, predictor: {path: predictor.py}, limits: {max_body_size: 1KiB}}
    - {name: count, predictor: {path: count.py}}
    - {name: total, predictor: {path: total.py}}
"""
PREDICTOR = '''
    from dataclasses import dataclass

    @dataclass
    class Person:
        age: int

    class PythonPredictor:
        """Tell whether a person is an adult."""

        def predict(self, payload: Person):
            return {"adult": payload.age >= 18}
'''
COUNT = """
    import os, time

    class PythonPredictor:
        def predict(self, payload):
            os.write(1, f"counting to {payload['to']}\\n".encode())
            for number in range(payload["to"]):
                yield number
                time.sleep(0.01)
"""
TOTAL = "class PythonPredictor:\n    def predict(self, payload: list[int]): return sum(payload)"
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture
def server(serve, project):
    files = {"m.onnx": models.times(2), "count.py": COUNT, "total.py": TOTAL}
    folder = project(SPEC, PREDICTOR, files)
    return serve(folder, env={"CORTEX_API_KEYS": "secret"})


async def use(server, mode):
    document = server.request("GET", "/openapi.json", headers=KEY).json()
    url = f"http://127.0.0.1:{server.port}/mcp"
    async with (
        create_mcp_http_client(KEY) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["double"].description == "Doubles numbers."
        assert tools["age"].description == "Tell whether a person is an adult."
        assert tools["age"].description in str(document["paths"]["/age/predict"])
        assert tools["age"].input_schema["properties"] == {"age": {"type": "integer"}}

        assert (await client.call_tool("age", {"age": 30})).structured_content == {"adult": True}
        assert (await client.call_tool("double", {"x": [2]})).structured_content == {"y": [4]}
        assert tools["total"].input_schema["required"] == ["payload"]
        total = await client.call_tool("total", {"payload": [1, 2]})
        assert total.structured_content == {"result": 3}
        wrong = await client.call_tool("age", {"age": "old"})
        assert wrong.is_error and 'field "age"' in wrong.content[0].text


def test_each_api_is_a_tool_behind_the_same_keys_and_limits(server, engine):
    for mode in ("auto", "legacy"):
        asyncio.run(use(server, mode))

    def call(name, arguments, headers=KEY):
        params = {"name": name, "arguments": arguments}
        message = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params}
        return server.post("/mcp", json=message, headers=headers)

    endless = {"name": "count", "arguments": {"to": 10**9}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": endless}
    with server.send(message, "Authorization: Bearer secret\r\n", "/mcp"):
        server.expect("counting to 1000000000")
    assert call("count", {"to": 2}).json()["result"]["structuredContent"] == {"result": [0, 1]}
    assert call("age", {"age": 1}, {}).status_code == 401
    assert call("age", {"age": 1, "more": "x" * 2000}).status_code == 413
    unknown = call("doubel", {}).json()
    assert unknown["id"] == 7 and 'did you mean "double"' in unknown["error"]["message"]
    assert server.post("/mcp", data="{", headers=KEY).json()["error"]["code"] == -32700
