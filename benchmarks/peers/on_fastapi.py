"""FastAPI on uvicorn. It has no batching.

- uvloop and httptools, which `uvicorn[standard]` brings. No access log and no proxy headers.
- Its OpenTelemetry traces, metrics and logs are off.
- `async def`, since a plain `def` goes to a thread pool, which on one core only costs.
- The body is a declared parameter, read by a faster parser than `json`, as in
  https://fastapi.tiangolo.com/how-to/custom-request-and-route/. Its type is `Any`, so that Pydantic
  does not visit each number.
- The route returns its own `Response`, which skips `jsonable_encoder`.
"""

from typing import Annotated, Any

import fast_json
import uvicorn
from fastapi import Body, FastAPI, Request, Response
from fastapi.routing import APIRoute
from onnx_model import PORT, Model

model = Model()


class TensorRequest(Request):
    async def json(self):
        return {"x": fast_json.decode(await self.body(), model.row_shape)}


class TensorRoute(APIRoute):
    def get_route_handler(self):
        handle = super().get_route_handler()

        async def handle_tensor(request):
            return await handle(TensorRequest(request.scope, request.receive))

        return handle_tensor


app = FastAPI(
    telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
)
app.router.route_class = TensorRoute


@app.post("/predict")
async def predict(x: Annotated[Any, Body(embed=True)]):
    return Response(fast_json.encode(model.run(x)), media_type="application/json")


uvicorn.run(
    app,
    host="127.0.0.1",
    port=PORT,
    loop="uvloop",
    http="httptools",
    access_log=False,
    proxy_headers=False,
    log_level="warning",
)
