"""The flags that say what a job is to do."""

import codecs
import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from cortex.cli.options import F, stacked

if TYPE_CHECKING:
    from cortex.jobs.state.records import JobOptions

_TYPES = {
    **dict.fromkeys(("text", "str", "string"), "text"),
    **dict.fromkeys(("integer", "int"), "integer"),
    **dict.fromkeys(("number", "float"), "number"),
    **dict.fromkeys(("boolean", "bool"), "boolean"),
}


def _parsed(parse: Callable[[Any], object]) -> Callable[..., object]:
    def callback(context: click.Context, parameter: click.Parameter, given: Any) -> object:
        try:
            return None if given is None else parse(given)
        except (ValueError, LookupError, RecursionError) as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _place(given: str) -> str:
    from cortex.lib.storage import urls

    if problem := urls.problem(given):
        raise ValueError(problem)
    given.encode()  # it is stored as JSON
    return urls.resolve(os.getcwd(), given)


def _output(given: str) -> str:
    from cortex.lib.storage import urls

    if urls.is_remote(url := _place(given)) and not urls.is_s3(url):
        raise ValueError("expected a local folder or s3://bucket/prefix")
    if os.path.isfile(url):
        raise ValueError(f"{url} is a file; results go in a folder")
    return url.rstrip("/") or "/"


def _names(given: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x.strip() for each in given for x in each.split(",") if x.strip()))


def _types(given: tuple[str, ...]) -> dict[str, str]:
    pairs = [each.rpartition("=") for each in _names(given)]
    if not all(name and kind.strip().lower() in _TYPES for name, _, kind in pairs):
        raise ValueError("expected COLUMN=TYPE, with text, integer, number or boolean")
    return {name.strip(): _TYPES[kind.strip().lower()] for name, _, kind in pairs}


def _config(given: str) -> dict[str, object]:
    if not isinstance(config := json.loads(given), dict):
        raise ValueError('expected a JSON object, such as {"threshold": 0.7}')
    return config


def _delimiter(given: str) -> str:
    if len(mark := "\t" if given.lower() in ("tab", "\\t") else given) != 1 or mark in '"\r\n':
        raise ValueError('expected one character, or "tab"')
    return mark


def _encoding(given: str) -> str:
    b"a".decode(given, "replace")  # not every codec is for text
    return codecs.lookup(given).name


def _seconds(given: str) -> float | None:
    from cortex.config.keys import Duration

    return float(Duration.parse(f"{given}s" if given.isdecimal() else given)) or None


def _choice(*words: str) -> click.Choice:  # type: ignore[type-arg]
    return click.Choice(words, case_sensitive=False)


def order_of(flags: dict[str, Any]) -> "JobOptions":
    from cortex.jobs.state.records import JobOptions, ReadOptions

    return JobOptions(
        config=flags["config"] or {},
        reading=ReadOptions(
            format=flags["input_format"],
            has_header=flags["header"],
            has_quotes=not flags["no_quotes"],
            **{x: flags[x] for x in ("encoding", "delimiter", "decimal", "types", "orient")},
        ),
        **{name: flags[name] for name in ("columns", "keep", "model", "output", "output_format")},
        batch_size=flags["batch_size"],
    )


def order_options(command: F) -> F:
    return stacked(_ORDER, command)


def round_options(command: F) -> F:
    return stacked(_ROUND, command)


_ORDER: list[Callable[[Any], Any]] = [
    click.option(
        "--input",
        "inputs",
        multiple=True,
        callback=_parsed(lambda given: list(map(_place, given))),
        metavar="FILE_OR_S3",
        help="JSON lines, JSON, CSV or Parquet, or a folder of them. May be repeated.",
    ),
    click.option(
        "--output", callback=_parsed(_output), metavar="DIR_OR_S3", help="For the results."
    ),
    click.option(
        "--output-format",
        "--format",
        type=_choice("jsonl", "csv"),
        default="jsonl",
        help="Default: jsonl.",
    ),
    click.option(
        "--keep",
        multiple=True,
        callback=_parsed(_names),
        metavar="COLUMNS",
        help="Copy these into the results.",
    ),
    click.option(
        "--columns",
        multiple=True,
        callback=_parsed(_names),
        metavar="COLUMNS",
        help="Use only these, in this order.",
    ),
    click.option(
        "--type",
        "types",
        multiple=True,
        callback=_parsed(_types),
        metavar="COLUMN=TYPE",
        help="For a predictor: text, integer, number or boolean. Default: inferred.",
    ),
    click.option(
        "--config", callback=_parsed(_config), metavar="JSON", help="Merged over predictor.config."
    ),
    click.option("--model", metavar="NAME", help="Which model, if the API has several."),
    click.option(
        "--batch-size",
        type=click.IntRange(1, 100_000),
        metavar="ROWS",
        help="Default: by the size of the input.",
    ),
    click.option(
        "--input-format",
        type=_choice("jsonl", "json", "csv", "parquet"),
        help="Default: by each file's name.",
    ),
    click.option(
        "--orient",
        type=_choice("records", "values", "columns", "index", "split", "table"),
        help="Of JSON that pandas' to_json wrote. Default: records or values.",
    ),
    click.option(
        "--encoding", callback=_parsed(_encoding), metavar="NAME", help="Default: Unicode."
    ),
    click.option(
        "--delimiter",
        callback=_parsed(_delimiter),
        metavar="CHARACTER",
        help="Of CSV. Default: told from the file.",
    ),
    click.option("--decimal", type=_choice(".", ","), help="Default: told from the file."),
    click.option(
        "--header/--no-header", default=None, help="Whether a CSV file's first row has names."
    ),
    click.option("--no-quotes", is_flag=True, help='A " in CSV is text like any other.'),
]
_ROUND: list[Callable[[Any], Any]] = [
    click.option(
        "--workers",
        type=click.IntRange(0, 100),
        default=1,
        metavar="N",
        help="Processes on this machine. 0 leaves the work to `cortex worker`. Default: 1.",
    ),
    click.option(
        "--timeout",
        callback=_parsed(_seconds),
        metavar="DURATION",
        help="End the job after so long, such as 8h.",
    ),
    click.option("--detach", is_flag=True, help="Print the job's id, and go on in the background."),
    click.option("--json", "as_json", is_flag=True, help="Print the status as JSON."),
]
