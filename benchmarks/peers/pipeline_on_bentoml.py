"""Two models in a row on BentoML, set as on_bentoml.py says. MODEL is their folder.

`Composed` gives each model a service, as BentoML's guide to composition does. `Single` runs both in
one method, so that neither has a route, a queue or batches of its own.
"""

import os

import bentoml
import numpy as np
from onnx_model import load

service = bentoml.service(
    workers=1,
    logging={"access": {"enabled": False}},
    metrics={"enabled": False},
    # By default it closes its session with a service every 100 calls, and fails those under way.
    runner_connection={"max_requests": 10**9},
)


def model(name):
    session = load(f"{os.environ['MODEL']}/{name}.onnx")
    return lambda x: session.run(None, {"x": np.asarray(x, np.float32)})[0]


@service
class First:
    def __init__(self):
        self.model = model("first")

    @bentoml.api
    async def predict(self, x: np.ndarray) -> np.ndarray:
        return self.model(x)


@service
class Second:
    def __init__(self):
        self.model = model("second")

    @bentoml.api
    async def predict(self, x: np.ndarray) -> np.ndarray:
        return self.model(x)


@service
class Composed:
    first = bentoml.depends(First)
    second = bentoml.depends(Second)

    @bentoml.api
    async def predict(self, x: np.ndarray) -> np.ndarray:
        return await self.second.to_async.predict(await self.first.to_async.predict(x))


@service
class Single:
    def __init__(self):
        self.first, self.second = model("first"), model("second")

    @bentoml.api
    async def predict(self, x: np.ndarray) -> np.ndarray:
        return self.second(self.first(x))
