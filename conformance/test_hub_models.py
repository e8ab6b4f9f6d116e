"""Holds real models from the Hub to sentence-transformers and transformers, through real clients.

Servers for the tuned path run in this environment, which has no PyTorch.
"""

import base64
import gzip
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from sklearn.datasets import load_sample_images

from conformance.environments import program
from cortex.serve.protocols.openai.cl100k import VOCABULARY
from tests.support.server import ROOT

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTENCES = [f"Parcel {n} left the depot on day {3 * n}, and was late." for n in range(60)]
TEXTS = [
    *("", " ", "Hello, World!", "  two  spaces \n\ttab ", "\x00\ufeff\u200b x"),
    *("Ein Kätzchen schläft.", "猫がソファで寝ている。", "Кошка спит 😀 ﬁ", "قطة نائمة"),
    "a <pad> b <mask> c [SEP] [MASK] </s>x <s>",
    # Between the 128 tokens of a tokenizer.json and MiniLM's 256, and beyond every model's limit.
    *(" ".join(SENTENCES[:14]), " ".join(SENTENCES)),
]
PHOTO = Path(load_sample_images().filenames[0])
SPOKEN = "The weather is very cold today, and we will stay at home."


def reference(model, task, inputs, **options):
    command = [program("sentence-transformers"), ROOT / "conformance/callers/hub_reference.py"]
    request = {"model": model, "task": task, "inputs": inputs, "options": options}
    return json.loads(subprocess.check_output(command, input=json.dumps(request).encode()))


def assert_agree(name, got, expected):
    error = np.abs(np.array(got) - expected).max()
    print(f"\n{name}: the largest difference is {error:.1e}")
    assert np.shape(got) == np.shape(expected) and error < 1e-4


def assert_same_objects(got, expected):
    assert expected
    for ours, theirs in zip(got, expected, strict=True):
        assert ours == theirs | {"score": pytest.approx(theirs["score"], abs=1e-4)}


@pytest.fixture
def hub(serve):
    """Serves a model by name. Downloads are kept between runs."""

    def hub(model, *, has_torch=False):
        options = {"command": [program("transformers", "cortex"), "serve"]} if has_torch else {}
        server = serve(f"hf://{model}", "--cache-dir", ROOT / ".tools/hub", **options)
        server.url = f"http://127.0.0.1:{server.port}"
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        return server

    return hub


@pytest.mark.parametrize(
    ("model", "has_torch"),
    [
        (MINILM, False),
        ("intfloat/e5-small-v2", False),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", False),
        ("sentence-transformers/all-distilroberta-v1", False),
        ("FacebookAI/xlm-roberta-base", False),
        ("sentence-transformers/all-mpnet-base-v2", True),
    ],
)
def test_embeddings_alone_and_in_any_batch(hub, model, has_torch):
    create = hub(model, has_torch=has_torch).openai.embeddings.create

    def embed(texts):
        return [each.embedding for each in create(input=texts, model=model).data]

    with ThreadPoolExecutor(len(TEXTS)) as pool:
        at_once = [vector for (vector,) in pool.map(embed, TEXTS)]
    alone = [vector for (vector,) in map(embed, TEXTS)]
    expected = reference(model, "embed", TEXTS)
    assert_agree(model, [alone, at_once, embed(TEXTS)], [expected] * 3)


def test_export_gives_the_numbers_of_the_model_that_it_was_made_from(hub):
    """It has none of the files of sentence-transformers, and so reads 512 tokens."""
    texts, model = TEXTS[:-1], "Xenova/all-MiniLM-L6-v2"
    got = hub(model).predict({"inputs": texts, "normalize": True})
    assert_agree(model, got, reference(MINILM, "embed", texts))


def test_reranker(hub):
    server, queries = hub(RERANKER), [*TEXTS[::3], *TEXTS[-2:]]
    logits = reference(RERANKER, "rerank", [[a, b] for a in queries for b in TEXTS])
    logits = np.reshape(logits, (len(queries), -1))
    client, raw, scores = cohere.ClientV2("none", base_url=server.url), [], []
    for query in queries:
        ranked = server.predict({"query": query, "texts": TEXTS, "raw_scores": True}, "/rerank")
        raw.append([x["score"] for x in sorted(ranked, key=lambda x: x["index"])])
        results = client.rerank(model="any", query=query, documents=TEXTS).results
        scores.append([x.relevance_score for x in sorted(results, key=lambda x: x.index)])
    assert_agree(RERANKER, [raw, scores], [logits, 1 / (1 + np.exp(-logits))])


def test_classifier(hub):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    inputs = [*TEXTS, {"text": TEXTS[-1], "text_pair": TEXTS[-2]}]
    server = hub(model)
    got = server.predict({"inputs": inputs})
    expected = reference(model, "text-classification", inputs, top_k=None, truncation=True)
    scores = ([[x["score"] for x in row] for row in each] for each in (got, expected))
    assert_agree(model, *scores)
    assert [x[0]["label"] for x in got] == [x[0]["label"] for x in expected]
    assert InferenceClient(server.url).text_classification("What a joy!")[0].label == "POSITIVE"


def test_langchain_with_its_default_settings(hub, tmp_path, monkeypatch):
    from langchain_openai import OpenAIEmbeddings

    # tiktoken would fetch this file from OpenAI. It names it by the hash of that URL.
    cached = tmp_path / "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
    cached.write_bytes(gzip.decompress(VOCABULARY.read_bytes()))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    server = hub(MINILM)
    client = OpenAIEmbeddings(base_url=f"{server.url}/v1", api_key="none")
    expected = server.predict({"inputs": TEXTS})
    assert_agree("LangChain", client.embed_documents(TEXTS), expected)
    assert_agree("LangChain", client.embed_query(TEXTS[6]), expected[6])


def test_entities_in_the_whole_of_a_long_text(hub):
    model, text = "dslim/bert-base-NER", "Ada Lovelace wrote to Charles Babbage from London."
    server = hub(model, has_torch=True)
    expected = reference(model, "token-classification", text, aggregation_strategy="simple")
    assert_same_objects(server.predict({"inputs": text}), expected)
    found = InferenceClient(server.url).token_classification(f"{TEXTS[-1]} {text}")
    assert found[-1].word == "London" and found[-1].start > len(TEXTS[-1])
    assert server.predict({"inputs": [""]}) == [[]]
    tensor = {"name": "text", "datatype": "BYTES", "shape": [1], "data": [text]}
    (output,) = server.predict({"inputs": [tensor]}, "/v2/models/bert-base-NER/infer")["outputs"]
    assert_same_objects(json.loads(output["data"][0]), expected)


def test_images(hub):
    model = "microsoft/resnet-50"
    server, data = hub(model, has_torch=True), PHOTO.read_bytes()
    expected = reference(model, "image-classification", str(PHOTO))
    assert_same_objects(server.post(data=data).json(), expected)
    assert_same_objects(server.post(files={"image": data}, data={"top_k": 2}).json(), expected[:2])
    assert_same_objects(server.predict({"inputs": base64.b64encode(data).decode()}), expected)
    found = InferenceClient(server.url).image_classification(PHOTO)
    assert [x.label for x in found] == [x["label"] for x in expected]
    for inputs in (str(PHOTO), f"{server.url}/healthz"):
        assert server.post(json={"inputs": inputs}).status_code == 400


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng, to speak")
@pytest.mark.parametrize("model", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_speech(hub, model, tmp_path):
    short, long = tmp_path / "short.wav", tmp_path / "long.wav"
    for path, text in ((short, SPOKEN), (long, " ".join([*SENTENCES[:9], SPOKEN]))):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "130", "-w", path, text], check=True)
    server = hub(model, has_torch=True)
    expected = reference(model, "automatic-speech-recognition", str(short))["text"]
    transcribe = server.openai.audio.transcriptions.create
    assert InferenceClient(server.url).automatic_speech_recognition(short).text == expected
    assert transcribe(model=model, file=short).text == expected.strip()
    assert "at home" in transcribe(model=model, file=long).text.lower()  # said after 30 seconds
    with pytest.raises(openai.BadRequestError, match="is not WAV"):
        transcribe(model=model, file=PHOTO)


def test_chat(hub):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    server = hub(model, has_torch=True)
    (answer,) = reference(model, "text-generation", messages, do_sample=False, max_new_tokens=12)
    expected = answer["generated_text"][-1]["content"]

    def chat(**options):
        options = {"temperature": 0, "max_tokens": 12, "messages": messages} | options
        return server.openai.chat.completions.create(model=model, **options)

    def said(**options):
        return chat(**options).choices[0].message.content

    assert "Paris" in said() == expected
    pieces = [x.choices[0].delta.content or "" for x in chat(stream=True)]
    assert "".join(pieces) == expected and len(pieces) > 5
    assert said(stop=["of Fr"]) == expected.partition("of Fr")[0]
    cut = chat(max_tokens=3)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)
    assert said(temperature=2, seed=1) == said(temperature=2, seed=1) != said(temperature=2, seed=2)
    reply = InferenceClient(server.url).chat_completion(messages, temperature=0, max_tokens=12)
    assert reply.choices[0].message.content == expected
    assert InferenceClient(server.url).text_generation("1, 2, 3,", max_new_tokens=2) == " 4"
    with pytest.raises(openai.BadRequestError, match="the model takes 8,192"):
        chat(messages=[{"role": "user", "content": "a " * 9000}])

    endless = {"messages": [{"role": "user", "content": "Count to 5000."}], "max_tokens": 8000}
    for options in ({"stream": True}, {"timeout": 1}):  # A caller that leaves frees the model.
        with suppress(openai.APITimeoutError), chat(**endless, **options) as stream:
            next(stream)
        assert said(timeout=10) == expected
