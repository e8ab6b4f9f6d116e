"""Embeds a text with all-MiniLM-L6-v2."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer


class ONNXPredictor:
    def __init__(self, onnx_client, model_path):
        self.client = onnx_client
        self.tokenizer = Tokenizer.from_file(str(Path(model_path, "tokenizer.json"))).compile()

    def inputs(self, text):
        (tokens,) = self.tokenizer.encode_batch([text])
        mask = np.array(tokens.attention_mask, bool)  # the tokeniser's file may ask for padding
        ids = np.int64(tokens.ids)[np.newaxis, mask]
        return {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }

    def predict(self, payload):
        (states,) = self.client.predict(self.inputs(payload["text"]))
        mean = states[0].mean(axis=0)
        return {"embedding": mean / np.linalg.norm(mean)}
