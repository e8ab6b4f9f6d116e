"""LitServe, set as in https://lightning.ai/docs/litserve/api-reference/litserver.

- One worker, and `fast_queue`, which returns answers by ZeroMQ.
- Batching on tiny and batchable: https://lightning.ai/docs/litserve/features/batching.
- uvloop and httptools, which it installs. No access log.

It parses with `json` before any hook of its user's runs, and has no setting for that.
"""

import litserve
import numpy as np
from onnx_model import BATCH_SIZE, BATCH_WAIT_MS, PORT, Model


class Inference(litserve.LitAPI):
    def setup(self, device):
        self.model = Model()

    def decode_request(self, request):
        return np.array(request["x"], np.float32)

    def batch(self, inputs):
        return inputs

    def predict(self, x):
        return self.model.run_together(x) if BATCH_SIZE > 1 else self.model.run(x)

    def encode_response(self, output):
        return {"y": output.tolist()}


if __name__ == "__main__":
    api = Inference(max_batch_size=BATCH_SIZE, batch_timeout=BATCH_WAIT_MS / 1000)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=1, fast_queue=True)
    server.run(
        host="127.0.0.1",
        port=PORT,
        log_level="warning",
        access_log=False,
        generate_client_file=False,
    )
