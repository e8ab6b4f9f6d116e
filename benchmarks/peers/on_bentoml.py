"""BentoML, set as in https://docs.bentoml.com/en/latest/reference/bentoml/configurations.html.

- One worker. No access log, no metrics and no usage tracking.
- uvloop and httptools are installed, and its uvicorn takes them up.
- Adaptive batching on batchable; on tiny it is slower. It chooses its own wait; `max_latency_ms` is
  when it gives up with a 503, so that stays at its default.
- Without batching the method is `async`, since a plain one goes to a thread, which on one core only
  costs.

It parses with Pydantic's own parser, and the answer is just the array.
"""

import bentoml
import numpy as np
from onnx_model import BATCH_SIZE, Model


@bentoml.service(workers=1, logging={"access": {"enabled": False}}, metrics={"enabled": False})
class Inference:
    def __init__(self):
        self.model = Model()

    if BATCH_SIZE > 1:

        @bentoml.api(batchable=True, max_batch_size=BATCH_SIZE)
        def predict(self, x: np.ndarray) -> np.ndarray:
            return self.model.run(x)

    else:

        @bentoml.api
        async def predict(self, x: np.ndarray) -> np.ndarray:
            return self.model.run(x)
