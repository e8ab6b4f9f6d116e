"""Defines and parses the flags of `cortex job` and `cortex worker`."""

import codecs
import json
import os
from collections.abc import Callable
from typing import Any, get_args

import click

from cortex.cli.options import F, add_options, option
from cortex.config.keys import Duration
from cortex.jobs.state.records import MAX_BATCH_ROWS, JobOptions, Orient, ReadOptions
from cortex.lib.storage import urls

_TYPES = {
    **dict.fromkeys(("text", "str", "string"), "text"),
    **dict.fromkeys(("integer", "int"), "integer"),
    **dict.fromkeys(("number", "float"), "number"),
    **dict.fromkeys(("boolean", "bool"), "boolean"),
}


def job_options_of(flags: dict[str, Any]) -> JobOptions:
    """Return the options that the values of `job_flags` give."""
    reading = ReadOptions(
        format=flags["input_format"],
        has_header=flags["header"],
        has_quotes=not flags["no_quotes"],
        **{name: flags[name] for name in ("encoding", "delimiter", "decimal", "types", "orient")},
    )
    names = ("columns", "keep", "model", "output", "output_format", "batch_size")
    return JobOptions(flags["config"] or {}, reading, **{name: flags[name] for name in names})


def job_flags(command: F) -> F:
    """Add the flags that say what a job reads and writes."""
    formats = _choice("jsonl", "json", "csv", "parquet")
    flags = [
        _parsed_flag(
            "--input inputs",
            "FILE_OR_S3",
            lambda given: list(map(_url, given)),
            "The rows to score: a JSON lines, JSON, CSV or Parquet file, or a folder of them. "
            "May be repeated.",
            multiple=True,
        ),
        _parsed_flag(
            "--output", "DIR_OR_S3", _output, "The folder or s3:// prefix for the results."
        ),
        click.option(
            "--output-format",
            "--format",
            type=_choice("jsonl", "csv", "parquet"),
            default="jsonl",
            help="The format of the results. Default: jsonl.",
        ),
        _parsed_flag(
            "--keep",
            "COLUMNS",
            _names,
            "Columns to copy into the results, separated by commas.",
            multiple=True,
        ),
        _parsed_flag(
            "--columns",
            "COLUMNS",
            _names,
            "Give the model or the predictor only these columns, in this order.",
            multiple=True,
        ),
        _parsed_flag(
            "--type types",
            "COLUMN=TYPE",
            _types,
            "Read this column as text, integer, number or boolean. Default: inferred.",
            multiple=True,
        ),
        _parsed_flag(
            "--config", "JSON", _config, "Values to merge over predictor.config for this job."
        ),
        click.option("--model", metavar="NAME", help="The model to use, if the API has several."),
        click.option(
            "--batch-size",
            type=click.IntRange(1, MAX_BATCH_ROWS),
            metavar="ROWS",
            help="The number of rows in each batch. Default: by the size of the input.",
        ),
        click.option(
            "--input-format",
            type=formats,
            help="The format of the input. Default: by each file's name or content.",
        ),
        click.option(
            "--orient",
            type=_choice(*get_args(Orient)),
            help="The orient of JSON input that pandas' to_json wrote. Default: records or values.",
        ),
        _parsed_flag(
            "--encoding",
            "NAME",
            _encoding,
            "The input's text encoding. Default: UTF-8, UTF-16 or UTF-32, as detected.",
        ),
        _parsed_flag(
            "--delimiter", "CHARACTER", _delimiter, "The delimiter of CSV input. Default: detected."
        ),
        click.option(
            "--decimal",
            type=_choice(".", ","),
            help="The decimal mark of CSV input. Default: detected.",
        ),
        click.option(
            "--header/--no-header",
            default=None,
            help="Whether a CSV file's first row has the columns' names. Default: detected.",
        ),
        click.option("--no-quotes", is_flag=True, help='Read a " in CSV input as ordinary text.'),
    ]
    return add_options(flags, command)


def round_flags(command: F) -> F:
    """Add the flags that say how a job is run, which `submit` and `retry` share."""
    flags = [
        click.option(
            "--workers",
            type=click.IntRange(0, 100),
            default=1,
            metavar="N",
            help="The number of worker processes on this machine. 0 leaves the work to "
            "`cortex worker`. Default: 1.",
        ),
        _parsed_flag("--timeout", "DURATION", _seconds, "End the job after this time, such as 8h."),
        click.option(
            "--detach", is_flag=True, help="Print the job's id, and go on in the background."
        ),
        click.option("--json", "as_json", is_flag=True, help="Print the status as JSON."),
    ]
    return add_options(flags, command)


def worker_flags(command: F) -> F:
    """Add the flags of `cortex worker`."""
    flags: list[Callable[[Any], Any]] = [
        option(
            "--workers",
            "CORTEX_JOB_WORKERS",
            "How many batches or requests it works on at once, each in a process. Default: 1.",
            type=click.IntRange(1, 100),
            default=1,
            metavar="N",
        ),
        option(
            "--metrics-port",
            "CORTEX_METRICS_PORT",
            "Serve /metrics on this port. 0 picks a free one, which the log gives.",
            type=click.IntRange(0, 65535),
            metavar="PORT",
        ),
        option(
            "--host",
            "CORTEX_HOST",
            "The address that --metrics-port listens on. Default: 127.0.0.1.",
            metavar="HOST",
        ),
        option(
            "--readiness-file",
            "CORTEX_READINESS_FILE",
            "For a readiness probe: a file that exists only while the worker is ready.",
            metavar="FILE",
        ),
    ]
    return add_options(flags, command)


def _parsed_flag(
    names: str, metavar: str, parse: Callable[[Any], object], help: str, *, multiple: bool = False
) -> Callable[[Any], Any]:
    """Return an option whose value goes through `parse`, which raises ValueError for a bad one."""

    def callback(context: click.Context, parameter: click.Parameter, given: Any) -> object:
        try:
            return None if given is None else parse(given)
        except (ValueError, LookupError, RecursionError) as error:
            raise click.BadParameter(str(error)) from None

    return click.option(
        *names.split(), metavar=metavar, callback=callback, help=help, multiple=multiple
    )


def _choice(*words: str) -> click.Choice:  # type: ignore[type-arg]
    return click.Choice(words, case_sensitive=False)


def _url(given: str) -> str:
    if problem := urls.problem(given):
        raise ValueError(problem)
    given.encode()  # it must be valid UTF-8, as it is stored in JSON
    return urls.resolve(os.getcwd(), given)


def _output(given: str) -> str:
    if urls.is_remote(url := _url(given)) and not urls.is_s3(url):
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
    return float(Duration.parse(f"{given}s" if given.isdecimal() else given)) or None
