"""The fastest JSON that we know, for the peers that let their user choose the parser.

simdjson reads the numbers straight into a buffer, as it does in Cortex Serve. That flattens them,
and the peers are spared the check that the lists had the model's shape.
"""

import numpy as np
import orjson
import simdjson

_parser = simdjson.Parser()


def decode(body, row_shape):
    numbers = _parser.parse(body)["x"].as_buffer(of_type="d")
    return np.frombuffer(numbers).astype(np.float32).reshape(-1, *row_shape)


def encode(y):
    return orjson.dumps({"y": y}, option=orjson.OPT_SERIALIZE_NUMPY)
