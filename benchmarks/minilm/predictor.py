"""Embeds a text with all-MiniLM-L6-v2."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer


class ONNXPredictor:
    def __init__(self, onnx_client, model_path):
        self.client = onnx_client
        # tokenizer.json cuts texts at 128 tokens. sentence-transformers uses this limit instead.
        settings = json.loads(Path(model_path, "sentence_bert_config.json").read_text())
        self.tokenizer = Tokenizer.from_file(str(Path(model_path, "tokenizer.json")))
        self.tokenizer.enable_truncation(settings["max_seq_length"])
        self.tokenizer.no_padding()

    def inputs(self, text):
        ids = np.int64([self.tokenizer.encode(text).ids])
        return {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }

    def predict(self, payload):
        (states,) = self.client.predict(self.inputs(payload["text"]))
        mean = states[0].mean(axis=0)
        return {"embedding": mean / np.linalg.norm(mean)}
