"""mosec, set as in "Performance tuning" in its README.

- One stage with one worker: there is one core, and a second stage would pickle every tensor.
- `deserialize` and `serialize` are its hooks for a faster parser than `json`.
- Dynamic batching on tiny as well as batchable: a batch shares one trip to the worker.
- Only warnings are logged. The timeout is raised from 3 s, so that a slow start fails no request.

Its metrics are always on.
"""

import fast_json
from mosec import Server, Worker
from onnx_model import BATCH_SIZE, BATCH_WAIT_MS, Model


class Inference(Worker):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def deserialize(self, data):
        return fast_json.decode(data, self.model.row_shape)

    def forward(self, data):
        return self.model.run_together(data) if BATCH_SIZE > 1 else self.model.run(data)

    def serialize(self, data):
        return fast_json.encode(data)


if __name__ == "__main__":
    server = Server()
    server.append_worker(
        Inference, max_batch_size=BATCH_SIZE, max_wait_time=BATCH_WAIT_MS, route="/predict"
    )
    server.run()
