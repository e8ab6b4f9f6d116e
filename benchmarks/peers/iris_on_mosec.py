"""mosec, running the steps of ../iris_batch.py, with the settings of on_mosec.py.

msgspec, which mosec depends on, parses the JSON and checks the four fields in one pass. In place of
a tracker it counts the species in memory, and is spared publishing the counts.
"""

import os
from collections import Counter

import msgspec
import numpy as np
from mosec import Server, ValidationError, Worker
from onnx_model import BATCH_SIZE, BATCH_WAIT_MS, load


class Flower(msgspec.Struct, gc=False):
    sepal_length: float
    sepal_width: float
    petal_length: float
    petal_width: float


class Inference(Worker):
    def __init__(self):
        super().__init__()
        self.session = load(os.path.join(os.environ["MODEL"], "model.onnx"))
        self.decoder, self.encoder = msgspec.json.Decoder(Flower), msgspec.json.Encoder()
        self.counts = Counter()

    def deserialize(self, data):
        try:
            return self.decoder.decode(data)
        except msgspec.DecodeError as error:
            raise ValidationError(error) from error

    def forward(self, data):
        flowers = data if BATCH_SIZE > 1 else [data]
        rows = [[x.sepal_length, x.sepal_width, x.petal_length, x.petal_width] for x in flowers]
        labels, odds = self.session.run(None, {"measurements": np.array(rows, np.float32)})
        self.counts.update(labels)
        results = [
            {"species": species, "probability": round(each[species], 3)}
            for species, each in zip(labels, odds, strict=True)
        ]
        return results if BATCH_SIZE > 1 else results[0]

    def serialize(self, data):
        return self.encoder.encode(data)


if __name__ == "__main__":
    server = Server()
    server.append_worker(
        Inference, max_batch_size=BATCH_SIZE, max_wait_time=BATCH_WAIT_MS, route="/predict"
    )
    server.run()
