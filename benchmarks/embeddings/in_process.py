"""Runs a library on the request on standard input, in that library's own environment."""

import json
import sys
import time


def reference(model, inputs):
    """Gives sentence-transformers' vectors for texts, or its logits for pairs."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if isinstance(inputs[0], str):
        return SentenceTransformer(model).encode(inputs).tolist()
    return CrossEncoder(model).predict(inputs, activation_fct=lambda x: x).tolist()


def fastembed(model, folder, inputs, batch_size):
    """Gives the texts a second, and the vectors."""
    from fastembed import TextEmbedding

    embedder = TextEmbedding(model, specific_model_path=folder, threads=1)
    list(embedder.embed(inputs[:32], batch_size))
    started = time.perf_counter()
    vectors = list(embedder.embed(inputs, batch_size))
    return len(inputs) / (time.perf_counter() - started), [each.tolist() for each in vectors]


print(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
