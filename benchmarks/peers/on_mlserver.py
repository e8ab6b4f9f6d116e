"""MLServer with a custom runtime, set as in https://docs.seldon.ai/mlserver/api-reference/settings.

- `parallel_workers` is 0: on one core, a pool only adds a trip through a queue.
- `debug` is off, and with it the access log. So are metrics and gzip.
- Adaptive batching on batchable; on tiny it gains nothing. See
  https://docs.seldon.ai/mlserver/user-guide/adaptive-batching.
- It uses uvloop and orjson by itself. httptools is installed, and its uvicorn takes it up.

It is asked in its own protocol, Open Inference, with the numbers in one flat list. Its settings are
environment variables, which `benchmarks/contestants.py` sets.
"""

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse
from onnx_model import Model


class Inference(MLModel):
    async def load(self):
        self.model = Model()
        return True

    async def predict(self, payload):
        y = self.model.run(NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])
