"""Holds embedders, classifiers and rerankers to a plain computation from the same weights."""

import json
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save

import cortex
from tests.support import hub, models
from tests.support.hub import TEXTS, TinyModel, assert_close, sentence_files, unit

MODEL = TinyModel()


@pytest.fixture
def load(tmp_path):
    with ExitStack() as stack:

        def load(files, keys=""):
            spec = f"predictor: {{models: {{path: m}}, {keys}}}"
            models.write_files(tmp_path / "m", {k: x for k, x in files.items() if x is not None})
            return stack.enter_context(
                cortex.load(models.write_files(tmp_path, {"cortex.yaml": spec}))
            )

        yield load


def ask(api, inputs, **parameters):
    return api.predict({"inputs": inputs, "parameters": parameters})


@pytest.mark.parametrize("family", hub.FAMILIES)
def test_embeddings_are_the_same_alone_and_in_any_batch(load, family):
    model = TinyModel(family)
    api, expected = load(model.files()), model.vectors(TEXTS)
    assert_close([ask(api, text) for text in TEXTS], expected)
    assert_close(ask(api, TEXTS), expected)
    assert_close(ask(api, TEXTS * 60), np.tile(expected, (60, 1)))  # which runs in parts


@pytest.mark.parametrize("family", hub.FAMILIES)
def test_classifier_ranks_its_labels_for_texts_and_pairs(load, family):
    model = TinyModel(family, labels := ["low", "fair", "high"])
    pairs = [(text, None) for text in TEXTS] + [("a cat", "long " * 40), ("ab " * 30, "c " * 30)]
    reply = ask(load(model.files()), [{"text": a, "text_pair": b} for a, b in pairs])
    for ranked, pair in zip(reply, pairs, strict=True):
        scores = hub.softmax(model.logits(*pair))
        assert [each["label"] for each in ranked] == [labels[at] for at in np.argsort(-scores)]
        assert_close([each["score"] for each in ranked], np.sort(scores)[::-1])


@pytest.mark.parametrize(
    ("problem", "function"),
    [("regression", lambda x: x), ("multi_label_classification", lambda x: 1 / (1 + np.exp(-x)))],
)
def test_problem_type_chooses_the_scores(load, problem, function):
    model = TinyModel(labels=["a", "b"], problem_type=problem)
    reply = (api := load(model.files())).predict({"text": "a cat"})
    with pytest.raises(cortex.HTTPError, match="all the scores"):
        api.predict({"text": "a cat", "top_k": 1})
    assert_close(list(reply["scores"][0].values()), function(model.logits("a cat")))


def test_reranker_takes_pairs_in_both_forms_and_no_single_text(load):
    api = load((model := TinyModel(labels=["LABEL_0"])).files())
    expected = model.relevance("a cat", TEXTS)
    assert_close([x["score"] for (x,) in ask(api, [["a cat", x] for x in TEXTS])], expected)
    assert_close(
        [x["score"] for x in api.predict([{"query": "a cat", "text": x} for x in TEXTS])], expected
    )
    with pytest.raises(cortex.HTTPError, match="expected pairs"):
        ask(api, ["a cat", "a dog"])
    with pytest.raises(cortex.HTTPError, match="always 1"):
        ask(api, [["a cat", "a dog"]], function_to_apply="softmax")


def test_regression_with_one_output_takes_single_texts(load):
    model = TinyModel(labels=["quality"], problem_type="regression")
    ((only,),) = ask(load(model.files()), "a cat")
    assert only == {"label": "quality", "score": pytest.approx(model.logits("a cat")[0], abs=1e-5)}


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode": ["mean", "max"]}, lambda x: np.r_[x.mean(0), x.max(0)]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(0) / np.sqrt(len(x))),
        (
            {"pooling_mode_weightedmean_tokens": True},
            lambda x: (weights := np.arange(len(x)) + 1) @ x / weights.sum(),
        ),
    ],
)
def test_pooling_and_length_limit_come_from_the_files(load, pooling, pool):
    api = load(MODEL.files() | sentence_files(pooling, normalises=False, limit=12))
    assert_close(ask(api, TEXTS), [pool(MODEL.states(x, limit=12)) for x in TEXTS])


def test_dense_layer_comes_before_normalising(load):
    dense = np.random.default_rng(1).normal(size=(5, hub.WIDTH)).astype(np.float32)
    api = load(MODEL.files() | sentence_files(dense=dense))
    projected = np.tanh(MODEL.vectors(TEXTS) @ dense.T)
    assert_close(ask(api, TEXTS), unit(projected))
    assert_close(ask(api, TEXTS, normalize=False), projected)
    assert_close(ask(api, TEXTS, dimensions=3), unit(projected[:, :3]))


@pytest.mark.parametrize("includes_prompt", [True, False])
def test_prompts(load, includes_prompt):
    pooling = {"pooling_mode": "mean", "include_prompt": includes_prompt}
    prompts = {"prompts": {"query": "q ", "text": "t x "}, "default_prompt_name": "text"}
    api = load(MODEL.files() | sentence_files(pooling, normalises=False, **prompts))
    for name, prompt, length in (("query", "q ", 2), (None, "t x ", 3)):
        states = MODEL.states(prompt + "a cat")[0 if includes_prompt else length :]
        assert_close(ask(api, "a cat", prompt_name=name), states.mean(axis=0))
    with pytest.raises(cortex.HTTPError, match='no prompt "querry"; did you mean "query"'):
        ask(api, "a", prompt_name="querry")


def test_sentence_similarity(load):
    vectors = unit(MODEL.vectors(TEXTS))
    reply = ask(load(MODEL.files()), {"source_sentence": TEXTS[0], "sentences": TEXTS[1:]})
    assert_close(reply, vectors[1:] @ vectors[0])


def test_long_text_is_cut_at_the_chosen_end_or_refused(load):
    api, text = load(MODEL.files()), "a " * 30 + "b " * 30
    assert_close(ask(api, [text], truncation_direction="Left"), MODEL.vectors(["b " * 30]))
    with pytest.raises(cortex.HTTPError, match=r'"a a .* makes 62 tokens, and the model takes 24'):
        ask(api, ["a cat and a dog"] * 300 + [text], truncate=False)


@pytest.mark.parametrize(
    ("payload", "status", "message"),
    [
        ({"inputs": [1, 2]}, 400, "expected a text or a list of texts"),
        ({"inputs": None}, 400, "expected a text"),
        ({"inputs": "a", "parameters": {"top_k": 1}}, 400, '"top_k" is not supported'),
        ({"inputs": "a", "pooling": "cls"}, 400, '"pooling" is not supported'),
        ({"text": "a", "parameters": {"dimensions": 0}}, 400, '"dimensions": expected `int` >= 1'),
        ({"inputs": "a", "dimensions": 17}, 400, "at most 16"),
        ({"text": "a", "dimensions": 17}, 400, "at most 16"),
        ({"inputs": "a", "parameters": [1]}, 400, "expected an object"),
        ({"inputs": ["a"] * 2049}, 413, "limits.max_texts"),
        (["a", "a" * 100_001], 413, "text 1 has 100,001 characters"),
    ],
)
def test_bad_request_names_its_cause(load, payload, status, message):
    with pytest.raises(cortex.HTTPError, match=message) as caught:
        load(MODEL.files()).predict(payload)
    assert caught.value.status == status


def test_older_files_give_the_same_numbers(load):
    """They have a vocab.txt alone, and other names for the weights of a normalisation."""
    names = {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}
    weights = MODEL.weights
    for new, old in names.items():
        weights = {name.replace(new, old): value for name, value in weights.items()}
    older = {
        "tokenizer.json": None,
        "vocab.txt": "\n".join(hub.WORDS),
        "model.safetensors": save(weights),
    }
    assert_close(ask(load(MODEL.files() | older), TEXTS), MODEL.vectors(TEXTS))


def test_weights_may_be_in_shards_of_bfloat16(load):
    halved = [(name, x.astype(ml_dtypes.bfloat16)) for name, x in MODEL.weights.items()]
    shards = {f"model-0000{n + 1}-of-00002.safetensors": save(dict(halved[n::2])) for n in (0, 1)}
    got = ask(load(MODEL.files() | shards | {"model.safetensors": None}), TEXTS)
    np.testing.assert_allclose(got, MODEL.vectors(TEXTS), atol=0.03)


def test_int8_is_near_and_does_not_depend_on_the_batch(load):
    api = load(MODEL.files(), "precision: int8")
    together = ask(api, TEXTS)
    assert 1e-4 < np.abs(together - MODEL.vectors(TEXTS)).max() < 0.05
    assert_close([ask(api, text) for text in TEXTS], together)


TABLE = np.random.default_rng(2).normal(size=(len(hub.WORDS), 4)).astype(np.float32)
OTHER = TinyModel(model_type="electra").files()


def test_other_encoder_runs_from_its_export(load):
    api = load(OTHER | {"onnx/model.onnx": hub.export(TABLE)})
    (tokenizer := hub.tokenizer()).enable_truncation(hub.LIMIT)
    expected = [TABLE[tokenizer.encode(text).ids].mean(axis=0, dtype=float) for text in TEXTS]
    assert_close(ask(api, TEXTS), expected)


@pytest.mark.parametrize(("keys", "payload"), [("", "input_ids"), ("type: huggingface", "inputs")])
def test_export_at_the_top_takes_tensors_unless_its_type_is_given(load, keys, payload):
    api = load(OTHER | {"model.onnx": hub.export(TABLE)}, keys)
    if payload == "inputs":
        assert_close(ask(api, ""), TABLE[[0, 2]].mean(axis=0, dtype=float))
    else:
        reply = api.predict({"input_ids": [[3]], "attention_mask": [[1]]})
        assert_close(reply["last_hidden_state"], TABLE[3].reshape(1, 1, -1).astype(float))


def config(**keys):
    return {"config.json": json.dumps(MODEL.config | keys)}


@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ({"model.safetensors": None, "pytorch_model.bin": "x"}, "", "pickle.*--allow-pickle"),
        (config(auto_map={"AutoModel": "own.Model"}), "", "code of its own.*--allow-pickle"),
        (config(model_type="electra", attn_implementation="a/b"), "", "code of its own"),
        (config(model_type="electra", transformers_weights="w.model"), "", "in a pickle"),
        (OTHER | {"model.safetensors.index.json": '{"weight_map": {"a": "w"}}'}, "", "in a pickle"),
        (config(architectures=["T5ForConditionalGeneration"]), "", "no task.*PythonPredictor"),
        (config(hidden_act="silu"), "precision: int8", "int8 is for BERT"),
        (config(architectures=["BertForSequenceClassification"]), "", "weights lack pooler"),
        ({"config.json": "{"}, "", "config.json is not JSON"),
        ({"model.safetensors": "version https://git-lfs.github.com/spec/v1"}, "", "git lfs pull"),
        ({"model.safetensors": save(MODEL.weights)[:-9]}, "", "its files are whole"),
        ({"tokenizer.json": None}, "", "no tokenizer.json"),
        (sentence_files() | {"modules.json": None}, "", "lacks modules.json"),
        (sentence_files() | {"1_Pooling/config.json": None}, "", "lacks 1_Pooling/config.json"),
        ({"modules.json": '[{"path": "", "type": "own.Pooling"}]'}, "", "modules own.Pooling"),
    ],
)
def test_model_that_cannot_be_run_exactly_is_refused(load, files, keys, message):
    with pytest.raises(cortex.StartError, match=message):
        load(MODEL.files() | files, keys)
