"""Continues a text or a chat with `transformers`, one request at a time."""

import math
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from queue import SimpleQueue
from time import monotonic
from typing import Annotated, Any

import numpy as np
import torch
from jinja2 import TemplateError
from msgspec import Meta, Struct

from cortex.lib.client.huggingface.binding import (
    Columns,
    Reply,
    TaskBinder,
    column,
    read_inputs,
)
from cortex.lib.client.huggingface.pretrained import DEVICE, PROVIDER, load_network, load_part
from cortex.lib.client.huggingface.repository import Repository
from cortex.lib.client.huggingface.tokenizer import length_limit
from cortex.lib.client.model import LastPiece, Model, refused_input
from cortex.lib.client.settings import RuntimeSettings, Task
from cortex.lib.errors import InputError, TimedOut
from cortex.lib.tensor.arrays import object_column
from cortex.lib.tensor.binding import PARAMS, Feed
from cortex.lib.tensor.parameters import Positive
from cortex.lib.tensor.signature import Array, Signature
from cortex.lib.wording import one_line

_DEFAULT_NEW_TOKENS = 256  # after a plain text, which a model may never end by itself
_SEED_LOCK = threading.Lock()  # PyTorch has one random generator, which a seed must not share
_Stop = Annotated[str, Meta(min_length=1, max_length=1000)]


class GenerationParameters(Struct, frozen=True):
    """Holds what a caller may ask of a text generator. None leaves it to the model's files."""

    max_new_tokens: Positive | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Positive | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Annotated[tuple[_Stop, ...], Meta(max_length=16)] = ()
    return_full_text: bool = False
    stream: bool = False


class _Message(Struct, frozen=True, forbid_unknown_fields=True):
    role: str
    content: str


class _GenerationBinder(TaskBinder):
    """Takes a text, or a chat's messages, which stay one cell of the input."""

    def read(self, inputs: Any, parameters: Any) -> tuple[Columns, Reply]:
        kind = str | Annotated[list[_Message], Meta(min_length=1)]
        given = read_inputs(inputs, kind, 'a text, or a list of {"role": ..., "content": ...}')
        if not isinstance(given, str):
            self.check_limits(object_column([x.content for x in given]))
            self.check_limits(object_column(["".join(x.role + x.content for x in given)]))
        return {"text": [given]}, lambda outputs: [{"generated_text": outputs[0][0]}]

    def check(self, feed: Feed) -> None:
        if feed.values[PARAMS].stream:
            raise InputError('"stream": only /v1/chat/completions streams')


class TextGenerator(Model):
    """A causal language model."""

    platform, provider, has_cycles = "huggingface", PROVIDER, True
    task = Task.GENERATION
    batching_obstacle = "a text generator takes one request at a time"
    example = {"inputs": "The capital of Switzerland is", "parameters": {"max_new_tokens": 4}}

    def __init__(self, repository: Repository, settings: RuntimeSettings) -> None:
        self.binder = _GenerationBinder((column("text"),), settings, GenerationParameters)
        self.signature = Signature(self.binder.reader.inputs, (column("generated_text"),))
        self._network = load_network("AutoModelForCausalLM", repository, settings)
        self._tokenizer = load_part("AutoTokenizer", repository, settings)
        self._limit = length_limit(repository)
        self._timeout = settings.timeout or math.inf
        ends = self._network.generation_config.eos_token_id
        self._ends = {*ends} if isinstance(ends, list) else {ends}

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        deadline, texts = monotonic() + self._timeout, []
        for prompt in feed["text"]:
            text = prompt if feed[PARAMS].return_full_text and type(prompt) is str else ""
            with closing(self._generate(prompt, feed[PARAMS])) as pieces:
                for piece in pieces:
                    if monotonic() > deadline:  # its caller has had a 504, and others wait
                        raise TimedOut()
                    text += piece
            texts.append(text)
        return [object_column(texts)]

    def batch_shares(self, feed: Mapping[str, Any]) -> Array:
        return np.ones(len(feed["text"]))

    def stream(self, feed: Mapping[str, Any]) -> Generator[str]:
        if len(feed["text"]) != 1:
            raise InputError(f"a stream takes one text, and got {len(feed['text'])}")
        return self._generate(feed["text"][0], feed[PARAMS])

    def _generate(
        self, prompt: str | list[_Message], asked: GenerationParameters
    ) -> Generator[str]:
        """Yield a piece of text for each token, which may be empty, and then a `LastPiece`."""
        prompt_ids = self._prompt_ids(prompt)
        if (room := self._limit - len(prompt_ids)) < 1:
            raise InputError(
                f"the prompt has {len(prompt_ids):,} tokens, and the model takes {self._limit:,}"
            )
        is_chat = not isinstance(prompt, str)
        most = min(asked.max_new_tokens or (room if is_chat else _DEFAULT_NEW_TOKENS), room)
        # Some tokenizers drop the space at the start of what they decode.
        context = [] if is_chat else prompt_ids[-4:]
        start = len(self._decode(context))
        ids, text, sent, has_ended = list[int](), "", 0, False
        with closing(self._tokens(prompt_ids, most, asked)) as tokens:
            for token in tokens:
                ids.append(token)
                text = self._decode(context + ids)[start:]
                ready, has_stopped = _ready_length(text, asked.stop)
                yield text[sent:ready]
                sent = max(sent, ready)
                if has_stopped:
                    text = ""
                if has_ended := has_stopped or token in self._ends:
                    break
        yield LastPiece.of(text[sent:], len(prompt_ids), len(ids), is_cut=not has_ended)

    def _prompt_ids(self, prompt: str | list[_Message]) -> list[int]:
        tokenizer = self._tokenizer
        if isinstance(prompt, str):
            ids: list[int] = tokenizer(prompt)["input_ids"]
        elif not tokenizer.chat_template:
            raise InputError(
                'the model has no chat template; send it a text in "inputs" at /predict'
            )
        else:
            messages = [{"role": x.role, "content": x.content} for x in prompt]
            try:
                ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)[
                    "input_ids"
                ]
            except TemplateError as error:
                raise refused_input(one_line(str(error))) from None
        if not ids:
            raise InputError("the prompt is empty")
        return ids

    def _decode(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(ids, **options))

    def _tokens(self, prompt: list[int], most: int, asked: GenerationParameters) -> Generator[int]:
        """Yield new tokens as another thread makes them. Closing this stops that thread."""
        tokens = _TokenQueue()

        def generate() -> None:
            try:
                with _SEED_LOCK:
                    torch.seed() if asked.seed is None else torch.manual_seed(asked.seed)
                    ids = torch.tensor([prompt], device=DEVICE)
                    self._network.generate(
                        ids,
                        attention_mask=torch.ones_like(ids),
                        max_new_tokens=most,
                        num_beams=1,
                        streamer=tokens,
                        stopping_criteria=[tokens.is_unwanted],
                        **_sampling(asked),
                    )
            except BaseException as error:
                tokens.queue.put(error)

        (thread := threading.Thread(target=generate, name="cortex-generate", daemon=True)).start()
        try:
            yield from tokens
        finally:
            tokens.is_closed = True
            thread.join()  # Python's exit aborts if a thread is inside PyTorch


class _TokenQueue:
    """Carries tokens from the thread of `generate`, as its streamer, to their reader."""

    def __init__(self) -> None:
        self.queue = SimpleQueue[list[int] | BaseException | None]()
        self.is_closed = False

    def put(self, ids: Any) -> None:
        if ids.ndim == 1:  # the prompt comes first, as a matrix
            self.queue.put(ids.tolist())

    def end(self) -> None:
        self.queue.put(None)

    def is_unwanted(self, ids: Any, scores: Any, **_: Any) -> Any:
        return torch.tensor([self.is_closed], device=ids.device)

    def __iter__(self) -> Iterator[int]:
        while (item := self.queue.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield from item


def _sampling(asked: GenerationParameters) -> dict[str, Any]:
    """Return the options of `generate`. Setting a temperature, top_p or top_k turns sampling on."""
    options: dict[str, Any] = {"repetition_penalty": asked.repetition_penalty}
    shaping = {"temperature": asked.temperature, "top_p": asked.top_p, "top_k": asked.top_k}
    if asked.do_sample is False or (asked.temperature is not None and asked.temperature < 1e-4):
        options["do_sample"] = False
    elif asked.do_sample or any(value is not None for value in shaping.values()):
        options |= shaping | {"do_sample": True}
    return {name: value for name, value in options.items() if value is not None}


def _ready_length(text: str, stops: Sequence[str]) -> tuple[int, bool]:
    """Return how much of a text may be sent, and whether a stop sequence has ended it there.

    What might be the start of a stop sequence, or half of a character, is held back.
    """
    if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
        return min(found), True
    text = text.rstrip("\ufffd")
    held = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
    return len(text) - max(held, default=0), False
