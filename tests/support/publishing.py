"""Publishes model versions under a running server, and keeps requests coming meanwhile."""

import json
import os
import shutil
import threading
import uuid
from contextlib import contextmanager

import requests

from tests.support import models
from tests.support.process import TIMEOUT

ADMIN = {"Authorization": "Bearer root"}
WITH_ADMIN = {"CORTEX_ADMIN_KEY": "root"}


def spec(keys="path: m", top="", predictor=""):
    """Return a cortex.yaml that polls for versions every 20 ms."""
    return f"name: m\npredictor: {{models: {{{keys}, poll_interval: 20ms}}, {predictor}}}\n{top}"


def version(factor, *examples):
    """Return the files of a version that multiplies by `factor`, with its examples."""
    files = {"model.onnx": models.times(factor)}
    return files | ({"examples.jsonl": lines(*examples)} if examples else {})


def inside(folder, files):
    """Return the files with a folder before each name."""
    return {f"{folder}/{name}": content for name, content in files.items()}


def lines(*examples):
    """Return examples as JSON lines."""
    return "".join(json.dumps(each) + "\n" for each in examples)


def doubling(factor=2, **more):
    """Return an example that a model passes if it multiplies by `factor`."""
    return {"request": [1, 2], "response": {"y": [factor, 2 * factor]}, **more}


def publish(folder, files):
    """Write each file atomically, as S3 does. A new folder appears whole."""
    staged = models.write_files(folder.parents[1] / f".{uuid.uuid4().hex}", files)
    folder.parent.mkdir(exist_ok=True)
    if not folder.exists():
        staged.rename(folder)
        return
    for name in files:
        os.replace(staged / name, folder / name)
    shutil.rmtree(staged)


def remove(folder):
    """Remove a folder atomically."""
    shutil.rmtree(folder.rename(folder.parents[1] / f".{uuid.uuid4().hex}"))


@contextmanager
def traffic(server, payload, callers=2, path="/predict"):
    """Send requests until the block ends. Yield the set of (status, version, body) seen."""
    seen, done = set(), threading.Event()

    def call():
        with requests.Session() as session:
            while not done.is_set():
                try:
                    url = f"http://127.0.0.1:{server.port}{path}"
                    reply = session.post(url, json=payload, timeout=TIMEOUT)
                    seen.add((reply.status_code, reply.headers.get("X-Model-Version"), reply.text))
                except requests.RequestException as error:
                    seen.add((None, None, repr(error)))

    threads = [threading.Thread(target=call) for _ in range(callers)]
    for thread in threads:
        thread.start()
    try:
        yield seen
    finally:
        done.set()
        for thread in threads:
            thread.join()
