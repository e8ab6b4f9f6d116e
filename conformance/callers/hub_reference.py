"""Prints what sentence-transformers or transformers answers for the request on standard input."""

import json
import sys

import av
import numpy as np
import sentence_transformers
import transformers


def samples(path):
    with av.open(path) as file:
        resampler = av.AudioResampler("flt", "mono", 16_000)
        frames = [x for frame in [*file.decode(audio=0), None] for x in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray().ravel() for frame in frames])


def answer(model, task, inputs, options):
    if task == "embed":
        return sentence_transformers.SentenceTransformer(model).encode(inputs, **options)
    if task == "rerank":
        return sentence_transformers.CrossEncoder(model).predict(inputs, **options)
    if task == "automatic-speech-recognition":
        inputs = samples(inputs)
    return transformers.pipeline(task, model)(inputs, **options)


print(json.dumps(answer(**json.load(sys.stdin)), default=lambda value: value.tolist()))
