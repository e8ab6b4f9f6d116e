"""Names the topic nearest in meaning to a sentence."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer


class ONNXPredictor:
    def __init__(self, onnx_client, config, model_path):
        self.client = onnx_client
        self.tokenizer = Tokenizer.from_file(str(Path(model_path, "tokenizer.json")))
        self.topics = list(config["topics"])
        self.centres = np.stack([self.embed(text) for text in config["topics"].values()])

    def embed(self, text):
        (tokens,) = self.tokenizer.encode_batch([text])
        inputs = {
            "input_ids": tokens.ids,
            "attention_mask": tokens.attention_mask,
            "token_type_ids": tokens.type_ids,
        }
        (states,) = self.client.predict(inputs)
        mean = states[0][np.array(tokens.attention_mask, bool)].mean(axis=0)
        return mean / np.linalg.norm(mean)

    def predict(self, payload):
        embedding = self.embed(payload["text"])
        return {"topic": self.topics[np.argmax(self.centres @ embedding)], "embedding": embedding}
