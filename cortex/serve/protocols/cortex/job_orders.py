"""Reads the body that submits a job."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from cortex.jobs.state.records import MAX_BATCH_ROWS, MAX_TIMEOUT, CellType, Orient
from cortex.lib.errors import InputError
from cortex.lib.tensor.json_codec import read_json
from cortex.lib.wording import one_line

MAX_CONFIG_DEPTH = 64

T = TypeVar("T")
_Few = Annotated[tuple[Annotated[str, Meta(max_length=4096)], ...], Meta(max_length=1000)]
_Globs = Annotated[tuple[str, ...], Meta(max_length=100)]


class _Source(Struct, kw_only=True, forbid_unknown_fields=True):
    batch_size: Annotated[int, Meta(ge=1, le=MAX_BATCH_ROWS)] | None = None


class ItemList(_Source, kw_only=True):
    items: Annotated[list[Any], Meta(min_length=1)]


class Files(_Source, kw_only=True):
    s3_paths: _Few
    includes: _Globs | None = None
    excludes: _Globs | None = None


class _Redrive(Struct, forbid_unknown_fields=True):
    max_receive_count: Annotated[int, Meta(ge=1, le=100)]
    arn: str = ""


class TaskOrder(Struct, kw_only=True, forbid_unknown_fields=True):
    timeout: Annotated[int, Meta(ge=1, le=MAX_TIMEOUT)] | None = None
    config: dict[str, Any] | None = None
    workers: Literal[1] = 1


class BatchOrder(TaskOrder, kw_only=True):
    workers: Annotated[int, Meta(ge=1)]  # type: ignore[assignment]
    item_list: ItemList | None = None
    file_path_lister: Files | None = None
    delimited_files: Files | None = None
    sqs_dead_letter_queue: _Redrive | None = None
    output: Annotated[str, Meta(max_length=4096)] | None = None
    output_format: Literal["jsonl", "csv"] = "jsonl"
    keep: _Few = ()
    columns: _Few = ()
    types: Annotated[dict[str, CellType], Meta(max_length=1000)] = {}
    header: bool | None = None
    orient: Orient | None = None
    model: Annotated[str, Meta(max_length=128)] | None = None


def read_order(data: bytes, kind: type[T]) -> T:
    try:
        order = msgspec.convert(read_json(data.strip() or b"{}"), kind)
    except msgspec.ValidationError as error:
        raise InputError(one_line(str(error).replace("`", "").replace("$.", ""))) from None
    level: list[Any] = [getattr(order, "config", None)]
    for _ in range(MAX_CONFIG_DEPTH):
        inner = (x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list))
        level = [item for items in inner for item in items]
    if level:
        raise InputError(f"config is nested more than {MAX_CONFIG_DEPTH} levels deep")
    return order
