"""What serving adds to a real model, MiniLM, for a single caller."""

import json
import shutil
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from benchmarks import cores, slices, workloads
from benchmarks.caller import Caller
from benchmarks.servers import ENGINES, serving
from benchmarks.verdicts import Verdict

MOST = 1.1
LENGTH_LIMIT = "sentence_bert_config.json"
TURNS, TURN_SECONDS = 50, 0.08
TEXT = (
    "I ordered a pair of walking boots two weeks ago, and the tracking page still says that the "
    "parcel is waiting at the depot. I leave for a trip on Friday and need them before then. Could "
    "you tell me whether they will arrive in time? If not, please cancel the order and refund my "
    "card, and I will buy a pair in town."
)


def judge(engine, folder):
    from benchmarks.minilm.predictor import ONNXPredictor  # only this part needs `tokenizers`

    project, payload = _project(folder), {"text": TEXT}
    with cores.on(cores.SERVER):  # where any threads of the tokeniser's then stay
        session = workloads.session(project / "model/model.onnx")
        direct = SimpleNamespace(predict=partial(session.run, None))
        predictor = ONNXPredictor(direct, project / "model")
        answer = predictor.predict(payload)["embedding"]
        tokens = predictor.inputs(TEXT)["input_ids"].size

    def alone():
        with cores.on(cores.SERVER):
            started = time.perf_counter()
            predictor.predict(payload)
            return time.perf_counter() - started

    def served():
        reply, seconds = caller.post(json.dumps(payload).encode())
        workloads.check(json.loads(reply)["embedding"], answer)
        return seconds

    with (
        serving(project, *ENGINES[engine], core=cores.SERVER) as server,
        Caller(server.port) as caller,
    ):
        ratio = slices.alternate(served, alone, TURNS, TURN_SECONDS)
    workload, against = f"MiniLM, {tokens} tokens", "the tokeniser and model alone"
    yield Verdict(engine, workload, "one caller's p50, ms", against, ratio, "at most", MOST)


def _project(folder):
    from huggingface_hub import hf_hub_download

    if not (project := folder / "minilm").exists():
        shutil.copytree(Path(__file__).with_name("minilm"), project)
        (project / "model").mkdir()
        for name in ("onnx/model.onnx", "tokenizer.json"):
            shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), project / "model")
        limit = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", LENGTH_LIMIT)
        shutil.copy(limit, project / "model")
    return project
