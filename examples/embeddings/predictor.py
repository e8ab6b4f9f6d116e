import json
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field
from tokenizers import Padding, Tokenizer, Truncation


class Texts(BaseModel):
    texts: list[str] = Field(min_length=1, max_length=64)


class ONNXPredictor:
    # With model_path, it is built for each version: a tokeniser and its weights change together.
    def __init__(self, onnx_client, model_path):
        self.client = onnx_client
        # tokenizer.json cuts texts at 128 tokens. sentence-transformers uses this limit instead.
        settings = json.loads(Path(model_path, "sentence_bert_config.json").read_text())
        tokenizer = Tokenizer.from_file(str(Path(model_path, "tokenizer.json")))
        tokenizer.truncation = Truncation(max_length=settings["max_seq_length"])
        tokenizer.padding = Padding()  # to the longest text of each request
        self.tokenizer = tokenizer.compile()

    def predict(self, payload: Texts):
        encoded = self.tokenizer.encode_batch(payload.texts)
        mask = np.array([each.attention_mask for each in encoded], np.int64)
        ids = np.array([each.ids for each in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (states,) = self.client.predict(inputs)
        sums = np.sum(states, axis=1, where=mask[..., np.newaxis] == 1)
        return {"embeddings": sums / np.linalg.norm(sums, axis=1, keepdims=True)}
