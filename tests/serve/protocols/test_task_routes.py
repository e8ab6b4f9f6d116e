"""Calls the routes of OpenAI, Cohere and TEI with their own clients, on a real server."""

import base64
import gzip
import hashlib

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError

from cortex.serve.protocols.openai.cl100k import VOCABULARY
from tests.support.hub import TEXTS, TinyModel, assert_close, sentence_files, unit
from tests.support.publishing import inside

EMBEDDER, RERANKER = TinyModel(), TinyModel(labels=["LABEL_0"])
CLASSIFIER = TinyModel(labels=["no", "yes"])
KEY = {"CORTEX_API_KEYS": "secret"}
PREDICTOR = """
    import cortex

    class PythonPredictor:
        def predict(self, payload):
            if "input" in payload:
                return [[len(text), 0, 4] for text in payload["input"] if text != "skip"]
            if "documents" in payload:
                return [text.count(payload["query"]) for text in payload["documents"]]
            if "file" in payload:
                return payload["file"].decode()
            words = payload["messages"][-1]["content"].split()
            return "whole" if words == ["whole"] else self.spell(words)

        def spell(self, words):
            for word in words:
                if word == "fail":
                    raise cortex.HTTPError(409, "no more words")
                yield {} if word == "object" else word + "\\n"
"""


def url(server):
    return f"http://127.0.0.1:{server.port}"


def openai_client(server, key="secret"):
    return openai.OpenAI(base_url=f"{url(server)}/v1", api_key=key, max_retries=0)


@pytest.fixture
def three_models(serve, project):
    files = inside("m/embed", EMBEDDER.files() | sentence_files())
    files |= inside("m/rerank", RERANKER.files()) | inside("m/mood", CLASSIFIER.files())
    spec = "predictor: {models: {dir: m}}\nlimits: {max_texts: 8, max_text_length: 300}"
    return serve(project(spec, files=files), env=KEY)


@pytest.fixture
def own_code(serve, project):
    return serve(project("name: own\npredictor: {path: predictor.py}", PREDICTOR))


def test_openai_embeddings(three_models):
    client, expected = openai_client(three_models), EMBEDDER.vectors(TEXTS)
    assert {each.id for each in client.models.list()} == {"embed", "rerank", "mood"}

    def embed(input=TEXTS, model="text-embedding-3-small", **options):
        reply = client.embeddings.create(input=input, model=model, **options)
        assert [each.index for each in reply.data] == list(range(len(reply.data)))
        return reply, [each.embedding for each in reply.data]

    reply, vectors = embed()
    assert_close(vectors, unit(expected))
    assert reply.model == "embed"
    assert reply.usage.prompt_tokens == sum(len(EMBEDDER.states(text)) for text in TEXTS)
    assert_close(embed(encoding_format="float", dimensions=4)[1], unit(expected[:, :4]))
    (text,) = embed(TEXTS[0], encoding_format="base64")[1]
    assert_close(np.frombuffer(base64.b64decode(text), "<f4"), unit(expected[0]))
    hello = unit(EMBEDDER.vectors(["hello world"]))
    assert_close(embed([15339, 1917])[1], hello)  # as LangChain sends it, in OpenAI's tokens
    assert_close(embed([[15339, 1917]])[1], hello)

    for options, status, message in [
        ({"input": ["a"] * 9}, 413, "limits.max_texts"),
        ({"input": ["a", "a" * 301]}, 413, "text 1 has 301 characters"),
        ({"input": [[58040] * 3]}, 413, "limits.max_text_length"),  # 128 spaces each
        ({"input": []}, 400, '"input": expected `array` of length >= 1'),
        ({"input": [200_000]}, 400, "no token of text"),
        ({"input": ["a", 1]}, 400, "a number among them"),
        ({"dimensions": 17}, 400, "at most 16"),
        ({"extra_body": {"task": "query"}}, 400, '"task" is not supported'),
        ({"model": "rerank"}, 400, "the model does text-ranking"),
    ]:
        with pytest.raises(openai.APIStatusError) as caught:
            embed(**options)
        assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
        assert message in caught.value.body["message"]
    with pytest.raises(openai.AuthenticationError) as caught:
        openai_client(three_models, "wrong").embeddings.create(input="a", model="embed")
    assert caught.value.code == "invalid_api_key"
    with pytest.raises(openai.NotFoundError, match="for text-generation: none"):
        client.chat.completions.create(model="x", messages=[{"role": "user", "content": "a"}])


def test_vocabulary_is_the_one_that_openai_publishes():
    digest = hashlib.sha256(gzip.decompress(VOCABULARY.read_bytes())).hexdigest()
    assert digest == "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"


def test_cohere_rerank(three_models):
    scores = RERANKER.relevance("a cat", TEXTS)
    order, asked = np.argsort(-scores).tolist(), {"model": "rerank-v3.5", "query": "a cat"}
    old, new = (x("secret", base_url=url(three_models)) for x in (cohere.Client, cohere.ClientV2))
    results = new.rerank(**asked, documents=TEXTS).results
    assert [each.index for each in results] == order
    assert_close([each.relevance_score for each in results], scores[order])
    documents = [{"text": text, "id": "x"} for text in TEXTS]
    results = old.rerank(**asked, documents=documents, top_n=2, return_documents=True).results
    assert [each.document.text for each in results] == [TEXTS[at] for at in order[:2]]
    (cut,) = new.rerank(**asked, documents=["a b c d"], max_tokens_per_doc=2).results
    assert_close([cut.relevance_score], RERANKER.relevance("a cat", ["a b"]))
    with pytest.raises(cohere.BadRequestError) as caught:
        old.rerank(**asked, documents=documents, rank_fields=["id"])
    assert '"rank_fields" is supported only as ["text"]' in caught.value.body["message"]
    with pytest.raises(cohere.UnauthorizedError) as caught:
        cohere.ClientV2("wrong", base_url=url(three_models)).rerank(**asked, documents=TEXTS)
    assert caught.value.body == {"message": "the key is wrong"}


def test_inference_client_and_tei(three_models):
    def client(path):
        return InferenceClient(url(three_models) + path, token="secret")

    vectors, embedder = EMBEDDER.vectors(TEXTS), client("/?model=embed")
    assert_close(embedder.feature_extraction(TEXTS[0], normalize=False), vectors[0])
    assert_close(client("/embed").feature_extraction(TEXTS), unit(vectors))
    similarities = embedder.sentence_similarity(TEXTS[0], TEXTS[1:])
    assert_close(similarities, unit(vectors)[1:] @ unit(vectors)[0])
    (top,) = client("/?model=mood").text_classification("a cat", top_k=1, function_to_apply="none")
    assert_close(top.score, CLASSIFIER.logits("a cat").max())
    with pytest.raises(HfHubHTTPError, match="the model takes 24"):
        embedder.feature_extraction("long " * 40, truncate=False)

    def rerank(**body):
        return three_models.post("/rerank", json=body, headers={"X-API-Key": "secret"}).json()

    (ranked,) = rerank(query="a", texts=["b"], raw_scores=True, return_text=True)
    logit = pytest.approx(RERANKER.logits("a", "b")[0], abs=1e-5)
    assert ranked == {"index": 0, "score": logit, "text": "b"}
    assert rerank(query="a") == {"error": "missing `texts`", "error_type": "Validation"}


def test_predictor_returns_vectors_scores_and_a_transcript(own_code):
    client = openai_client(own_code)
    assert [each.id for each in client.models.list()] == ["own"]
    reply = client.embeddings.create(input=["abc", "a"], model="any", dimensions=2)
    assert [each.embedding for each in reply.data] == [[3, 0], [1, 0]]
    assert own_code.predict({"inputs": "abc"}, "/embed") == [[0.6, 0, 0.8]]
    with pytest.raises(openai.InternalServerError, match=r"each of the 2 texts.*shape \[1, 3\]"):
        client.embeddings.create(input=["a", "skip"], model="any")
    reranker = cohere.ClientV2("none", base_url=url(own_code))
    results = reranker.rerank(model="any", query="a", documents=["b", "aa", "a"]).results
    assert [(x.index, x.relevance_score) for x in results] == [(1, 2), (2, 1), (0, 0)]
    transcribe = client.audio.transcriptions.create
    assert transcribe(model="any", file=("a.wav", b"Hello")).text == "Hello"
    assert transcribe(model="any", file=b"Hello", response_format="text") == "Hello\n"
    with pytest.raises(openai.BadRequestError, match='"response_format": invalid'):
        transcribe(model="any", file=b"Hello", response_format="srt")


def test_predictor_yields_a_chat(own_code, engine):
    def chat(content, **options):
        messages = [{"role": "user", "content": content}]
        create = openai_client(own_code).chat.completions.create
        return create(model="any", messages=messages, **options)

    (choice,) = chat([{"type": "text", "text": "one two"}], n=1).choices
    assert (choice.message.content, choice.finish_reason) == ("one\ntwo\n", "stop")
    *chunks, usage = chat("one two", stream=True, stream_options={"include_usage": True})
    assert [x.choices[0].delta.content for x in chunks] == ["", "one\n", "two\n", None]
    assert (chunks[-1].choices[0].finish_reason, usage.choices) == ("stop", [])
    assert chat("whole").choices[0].message.content == "whole"
    assert "".join(x.choices[0].delta.content or "" for x in chat("whole", stream=True)) == "whole"
    streamed = InferenceClient(url(own_code)).chat_completion(
        [{"role": "user", "content": "a"}], stream=True
    )
    assert [x.choices[0].delta.content for x in streamed] == ["", "a\n", None]

    for content, options in [("one fail", {}), ("fail", {"stream": True})]:
        with pytest.raises(openai.ConflictError, match="no more words"):
            chat(content, **options)
    with pytest.raises(openai.APIError, match="no more words"):
        list(chat("one fail", stream=True))
    with pytest.raises(openai.InternalServerError, match="needs text"):
        chat("one object")
    for options in ({"n": 2}, {"logprobs": True}, {"tools": [{"type": "function"}]}):
        with pytest.raises(openai.BadRequestError, match="is supported only as"):
            chat("one", **options)
    with pytest.raises(openai.BadRequestError, match="image_url"):
        chat([{"type": "image_url", "image_url": {"url": "x"}}])
