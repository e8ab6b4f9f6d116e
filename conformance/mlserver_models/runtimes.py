"""Defines models that use only MLServer's own API."""

import asyncio
import typing
from pathlib import Path

import mlserver
import numpy as np
import pandas as pd
from mlserver import MLModel
from mlserver.codecs import NumpyCodec, StringCodec, decode_args
from mlserver.errors import MLServerError
from mlserver.handlers import custom_handler
from mlserver.logging import logger
from mlserver.types import InferenceResponse, MetadataTensor, Parameters, ResponseOutput
from mlserver.utils import get_model_uri

Names = typing.List[str]  # noqa: UP006 - decode_args knows only this spelling


def reply(model, *outputs, **more):
    return InferenceResponse(
        model_name=model.name, model_version=model.version, outputs=list(outputs), **more
    )


def text(name, *values):
    return StringCodec.encode_output(name, list(values))


class Sum(MLModel):
    async def predict(self, payload):
        rows = self.decode(payload.inputs[0], default_codec=NumpyCodec)
        return reply(self, NumpyCodec.encode_output("total", rows.sum(axis=1, keepdims=True)))


class Text(MLModel):
    async def predict(self, payload):
        return reply(self, text("output", *self.decode(payload.inputs[0], StringCodec)))


class Scaled(MLModel):
    async def load(self):
        self.factor = int(Path(await get_model_uri(self.settings, ["factor.txt"])).read_text())
        self.outputs = [MetadataTensor(name="output-1", datatype="FP32", shape=[-1, -1])]
        mlserver.register("scaled_rows", "Rows in each request")
        logger.info("the factor is %d", self.factor)
        return True

    async def predict(self, payload):
        rows = self.decode_request(payload)
        mlserver.log(scaled_rows=len(rows))
        return self.encode_response(rows * self.factor)

    @custom_handler(rest_path="/factor", rest_method="GET")
    async def show(self) -> int:
        return self.factor


class Echo(MLModel):
    """Returns each input unchanged, and describes the rest of the request."""

    async def predict(self, payload):
        headers = payload.parameters.headers
        seen = {
            "inputs": [repr(each) for each in payload.inputs],
            "outputs": repr(payload.outputs),
            "parameters": payload.parameters.model_dump(exclude={"headers"}),
            "headers": sorted(x for x in headers.items() if x[0].startswith(("Ce-", "x-shop"))),
        }
        outputs = [ResponseOutput(**dict(each)) for each in payload.inputs]
        own = Parameters(headers={"X-Shop-Till": "4"}, currency="NOK", items=3, paid=True)
        return reply(self, *outputs, text("seen", str(seen)), parameters=own, id="its own")


class Codecs(MLModel):
    """Changes each value, so that it must have been decoded."""

    async def predict(self, payload):
        if isinstance(whole := self.decode_request(payload), pd.DataFrame):
            return self.encode_response(whole[::-1].astype({"city": object}))
        if whole is not payload:
            return self.encode_response(whole[::-1])
        values = [self.decode(each)[::-1] for each in payload.inputs]
        return reply(self, *map(self.encode, values, payload.outputs))


class Arguments(MLModel):
    @decode_args
    async def predict(self, prices: np.ndarray, names: Names) -> tuple[np.ndarray, np.ndarray]:
        return prices * 2, np.array([len(name) for name in names])


class Table(MLModel):
    @decode_args
    async def predict(self, rows: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"cost": rows["price"] * rows["count"]})


class Words(MLModel):
    async def predict_stream(self, payloads):
        async for payload in payloads:
            for word in self.decode(payload.inputs[0], StringCodec)[0].split():
                if word == "fail":
                    raise MLServerError("the word was fail", 422)
                own = Parameters(headers={"X-Shop-Word": word})
                yield reply(self, text("word", word), parameters=own)


class Batched(MLModel):
    async def predict(self, payload):
        rows = NumpyCodec.decode_input(payload.inputs[0])
        sizes = np.full(len(rows), len(rows))
        return reply(self, *map(NumpyCodec.encode_output, ("total", "size"), (rows.sum(1), sizes)))


class Barrier(MLModel):
    """Answers only once `callers` calls are under way at the same time."""

    async def load(self):
        self.barrier = asyncio.Barrier(self.settings.parameters.extra["callers"])
        return True

    async def predict(self, payload):
        await self.barrier.wait()
        return reply(self, text("met", "yes"))


class Failing(MLModel):
    async def predict(self, payload):
        if status := payload.inputs[0].data[0]:
            raise MLServerError(f"refused with {status}", status)
        raise ValueError("a secret")
