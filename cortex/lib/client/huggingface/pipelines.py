"""Runs the pipelines of `transformers` for entities, images and speech.

A pipeline would open a text as a path or a URL, so it is given only decoded images and sound.
"""

import base64
import io
import threading
import wave
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import transformers
from msgspec import Meta, Struct
from msgspec.structs import asdict

from cortex.lib.client.huggingface.audio import decode_audio
from cortex.lib.client.huggingface.binding import (
    Columns,
    Reply,
    TaskBinder,
    column,
    one_or_many,
    read_inputs,
)
from cortex.lib.client.huggingface.pretrained import DEVICE, PROVIDER, load_network, load_part
from cortex.lib.client.huggingface.repository import Repository
from cortex.lib.client.huggingface.tokenizer import length_limit
from cortex.lib.client.model import Model, refused_input
from cortex.lib.client.settings import RuntimeSettings, Task
from cortex.lib.errors import InputError
from cortex.lib.images import ImageDecoder, example_image
from cortex.lib.tensor.arrays import BYTES, object_column
from cortex.lib.tensor.binding import PARAMS, Feed
from cortex.lib.tensor.parameters import Positive
from cortex.lib.tensor.signature import JSON_ROWS, Array, Field, Signature
from cortex.lib.wording import one_line, quote

_WINDOW_SECONDS = 30  # of sound that a speech model takes at once


def _objects(name: str) -> Field:
    """Return an output that has a list of JSON objects for each row."""
    return Field(name, JSON_ROWS, required=False)


class _TextBinder(TaskBinder):
    def read(self, inputs: Any, parameters: Any) -> tuple[Columns, Reply]:
        texts, reply = one_or_many(
            read_inputs(inputs, str | list[str], "a text or a list of texts")
        )
        return {"text": texts}, reply


class _FileBinder(TaskBinder):
    """Takes a file as a request's whole body, as an upload, or in base64 under "inputs"."""

    def __init__(self, inputs: tuple[Field, ...], settings: RuntimeSettings, kind: Any) -> None:
        super().__init__(inputs, settings, kind)
        self.reader.takes_file = True

    def bind(self, payload: Any) -> Feed:
        return super().bind({"inputs": payload} if isinstance(payload, bytes) else payload)

    def read(self, inputs: Any, parameters: Any) -> tuple[Columns, Reply]:
        files, reply = one_or_many(inputs)
        return {self.reader.inputs[0].name: list(map(_file_content, files))}, reply


class _SpeechBinder(_FileBinder):
    def read(self, inputs: Any, parameters: Any) -> tuple[Columns, Reply]:
        columns, pick = super().read(inputs, parameters)

        def reply(outputs: list[Any]) -> Any:
            rows = zip(*outputs, strict=True)
            return pick([[{"text": text} | ({"chunks": x} if x else {}) for text, x in rows]])

        return columns, reply


def _file_content(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    try:
        return base64.b64decode("".join(value.split(";base64,")[-1].split()), validate=True)
    except (AttributeError, ValueError):
        problem = f"expected a file in base64, got {quote(value)}; a path or a URL is never opened"
        raise InputError(f'"inputs": {problem}') from None


class _PipelineModel(Model):
    """Gives a pipeline one input at a time. Calls take turns, as its tokenizer has state."""

    platform, provider, has_cycles = "huggingface", PROVIDER, True
    batching_obstacle = None
    task: Task

    def __init__(self, binder: TaskBinder, outputs: tuple[Field, ...], **parts: Any) -> None:
        self.signature, self.binder = Signature(binder.reader.inputs, outputs), binder
        self._pipeline = transformers.pipeline(self.task.value, device=DEVICE, **parts)
        self._lock = threading.Lock()

    @abstractmethod
    def _answer(self, cell: Any, asked: Any) -> tuple[Any, ...]:
        """Return the outputs for one row."""

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        try:
            with self._lock:
                rows = [self._answer(x, feed[PARAMS]) for x in feed[self.signature.inputs[0].name]]
        except ValueError as error:
            raise refused_input(one_line(str(error))) from None
        outputs = [[row[at] for row in rows] for at in range(len(self.signature.outputs))]
        pairs = zip(self.signature.outputs, outputs, strict=True)
        return [x if field.type is JSON_ROWS else object_column(x) for field, x in pairs]

    def batch_shares(self, feed: Mapping[str, Any]) -> Array:
        return np.ones(len(feed[self.signature.inputs[0].name]))


class _EntityParameters(Struct, frozen=True):
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = "simple"
    ignore_labels: tuple[str, ...] = ("O",)
    stride: Annotated[int, Meta(ge=0)] | None = None


class _EntityFinder(_PipelineModel):
    """Finds entities in the whole of a text, in overlapping windows if it is long."""

    task = Task.ENTITIES
    example = {"inputs": "Bern is the capital of Switzerland."}

    def __init__(self, repository: Repository, settings: RuntimeSettings) -> None:
        self._limit = length_limit(repository)
        super().__init__(
            _TextBinder((column("text"),), settings, _EntityParameters),
            (_objects("entities"),),
            model=load_network("AutoModelForTokenClassification", repository, settings),
            tokenizer=load_part(
                "AutoTokenizer", repository, settings, model_max_length=self._limit
            ),
        )

    def _answer(self, cell: str, asked: _EntityParameters) -> tuple[Any, ...]:
        stride = self._limit // 4 if asked.stride is None else asked.stride
        if stride > self._limit // 2:
            raise InputError(f'"stride": expected at most {self._limit // 2}, got {stride}')
        options = {"aggregation_strategy": asked.aggregation_strategy, "stride": stride}
        if asked.aggregation_strategy == "none":  # with which windows cannot be joined
            del options["stride"]
            if len(self._pipeline.tokenizer(cell)["input_ids"]) > self._limit:
                raise InputError(
                    f"a text of over {self._limit} tokens needs an aggregation_strategy"
                )
        return (self._pipeline(cell, ignore_labels=list(asked.ignore_labels), **options),)


class _LabelParameters(Struct, frozen=True):
    top_k: Positive = 5
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class _ImageClassifier(_PipelineModel):
    task = Task.IMAGE_CLASSIFICATION
    example = {"inputs": example_image()}

    def __init__(self, repository: Repository, settings: RuntimeSettings) -> None:
        self._decoder = ImageDecoder(settings.max_image_pixels)
        super().__init__(
            _FileBinder((column("image", BYTES),), settings, _LabelParameters),
            (_objects("labels"),),
            model=load_network("AutoModelForImageClassification", repository, settings),
            image_processor=load_part("AutoImageProcessor", repository, settings),
        )

    def _answer(self, cell: bytes, asked: _LabelParameters) -> tuple[Any, ...]:
        return (self._pipeline(self._decoder.decode(cell), **asdict(asked)),)


class _SpeechParameters(Struct, frozen=True):
    return_timestamps: bool = False
    language: str | None = None


def _silence() -> str:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(b"\x80" * 400)
    return base64.b64encode(file.getvalue()).decode()


class _Transcriber(_PipelineModel):
    """Writes down speech of any length, with Whisper or a CTC model such as wav2vec2."""

    task = Task.TRANSCRIPTION
    example = {"inputs": _silence()}

    def __init__(self, repository: Repository, settings: RuntimeSettings) -> None:
        self._is_whisper = repository.config.get("model_type") == "whisper"
        loader = "AutoModelForSpeechSeq2Seq" if self._is_whisper else "AutoModelForCTC"
        super().__init__(
            _SpeechBinder((column("audio", BYTES),), settings, _SpeechParameters),
            (column("text"), _objects("chunks")),
            model=load_network(loader, repository, settings),
            tokenizer=load_part("AutoTokenizer", repository, settings),
            feature_extractor=load_part("AutoFeatureExtractor", repository, settings),
        )

    def _answer(self, cell: bytes, asked: _SpeechParameters) -> tuple[Any, ...]:
        rate = self._pipeline.feature_extractor.sampling_rate
        samples = decode_audio(cell, rate)
        is_long = len(samples) > _WINDOW_SECONDS * rate
        options: dict[str, Any] = {}
        if self._is_whisper:  # It finds its way through long sound by its own timestamps.
            options["return_timestamps"] = asked.return_timestamps or is_long
            options["generate_kwargs"] = {"language": asked.language} if asked.language else {}
        elif asked.language:
            raise InputError('"language": the model cannot be told one')
        else:
            options["return_timestamps"] = "word" if asked.return_timestamps else None
            options["chunk_length_s"] = _WINDOW_SECONDS if is_long else None
            samples = np.pad(samples, (0, max(rate // 10 - len(samples), 0)))  # for its filters
        result = self._pipeline(samples, **options)
        return result["text"], result["chunks"] if asked.return_timestamps else []


def load_pipeline(repository: Repository, settings: RuntimeSettings) -> Model:
    """Load the model for a repository's task."""
    kinds = (_EntityFinder, _ImageClassifier, _Transcriber)
    return next(x for x in kinds if x.task is repository.task)(repository, settings)
