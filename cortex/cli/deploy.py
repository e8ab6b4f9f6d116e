"""Defines `cortex push`, `cortex image` and `cortex manifests`."""

import re
import shlex
import signal
from typing import Any

import click

from cortex.cli.job import submit
from cortex.cli.options import (
    Decorator,
    absolute_path,
    allow_pickle_option,
    cache_dir_option,
    choice_type,
    exit_on_error,
    install_option,
    load_options,
    parsed_by,
)
from cortex.config import plugins
from cortex.lib.client.runtimes import RUNTIMES
from cortex.lib.storage import urls
from cortex.tools.deploy.cluster_keys import IMAGE_NAME
from cortex.tools.deploy.image import ImageOptions, make_image
from cortex.tools.deploy.manifests import render_manifests
from cortex.tools.deploy.workload import ClusterOptions, JobCommand

# TensorFlow is left out, as it has an image variant of its own.
_RUNTIME_EXTRAS = {x.extra for x in RUNTIMES.values() if x.extra} - {"tensorflow"}
_EXTRAS = sorted(
    {"fsspec", "mlflow", "otel", "parquet", "protoc", "transformers", *_RUNTIME_EXTRAS}
)
# Kubernetes names are DNS labels, or a few of them joined by dots.
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME = rf"{_LABEL}(\.{_LABEL}){{0,2}}"
_NAME_RULE = 'a name of small letters, digits and "-"'
# The variables in which Cortex Serve and its libraries take secrets.
_SECRET_VARIABLES = re.compile(
    r"CORTEX_(API_KEYS|ADMIN_KEY)|HF_TOKEN|HUGGING_FACE_HUB_TOKEN|OTEL_EXPORTER_OTLP_(\w+_)?HEADERS"
    r"|AWS_(SECRET_ACCESS_KEY|(SESSION|SECURITY|CONTAINER_AUTHORIZATION)_TOKEN)"
    r"|AZURE_(STORAGE_)?(ACCOUNT_KEY|SAS_TOKEN|CONNECTION_STRING|CLIENT_SECRET)"
)
_URL_WITH_PASSWORD = re.compile(r"://[^/@:\s]*:[^/@\s]+@")


def _matching(pattern: str, expected: str, metavar: str) -> dict[str, Any]:
    """Return the settings of an option whose value must match a pattern."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text := text.strip(), re.ASCII):
            raise ValueError(f"expected {expected}, got {text!r}")
        return text

    return {"callback": parsed_by(check), "metavar": metavar}


_IMAGE = _matching(IMAGE_NAME, "a name such as team/iris:3", "IMAGE")
_api_option: Decorator = click.option(
    "--api",
    help="Use only this one of the file's APIs, with those that it calls. Default: all of them; a "
    "container serves them together, or the one that $CORTEX_API_NAME names.",
    metavar="NAME",
)


@click.command()
@click.argument("places", nargs=-1, metavar="[TARGET] s3://BUCKET/PREFIX")
@_api_option
@click.option(
    "--no-check",
    help="Upload without running `cortex check`, as when the project's packages are not installed "
    "here. The spec is still validated.",
    is_flag=True,
)
@install_option
@allow_pickle_option
@cache_dir_option
def push(places: tuple[str, ...], no_check: bool, **flags: Any) -> None:
    """Check a project, upload it to S3 with its local models, and print its spec's URL.

    TARGET is a project folder (default: this one), or anything else on this machine that
    `cortex serve` takes. Dot files, and those that .cortexignore names, are not sent. Only what
    has changed is uploaded, and every earlier URL stays valid.
    """
    from cortex.tools.deploy.push import push_project  # imports boto3, which is slow

    if not 1 <= len(places) <= 2 or not urls.is_s3(places[-1]) or urls.problem(places[-1]):
        raise click.UsageError("say where it is to go: cortex push [TARGET] s3://BUCKET/PREFIX")
    target, destination = places if len(places) == 2 else (None, places[0])
    parts = [part for part in destination.partition("://")[2].split("/") if part]
    if {".", ".."} & set(parts) or not destination.isprintable():
        raise click.UsageError(f"{destination!r} is not a plain bucket and prefix")
    options = load_options(target, flags)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up, as after Ctrl-C.
    with exit_on_error():
        url = push_project(options, "s3://" + "/".join(parts), checks=not no_check)
    click.echo(url)


@click.command()
@click.argument("target", required=False)
@click.option("--tag", "-t", help="The image's name and tag. Default: the API's name.", **_IMAGE)
@click.option(
    "--bake-model",
    help="Also put remote models into the image, in the versions that would serve now. "
    "Local models are always put in.",
    is_flag=True,
)
@click.option(
    "--output",
    "-o",
    help="The folder for the build context. An earlier context is replaced, and any other folder "
    "with files is refused. Default: .cortex-image.",
    default=".cortex-image",
    callback=parsed_by(lambda given: absolute_path(given or ".cortex-image")),
    metavar="DIR",
)
@click.option(
    "--base",
    help="The image to start from, which needs a shell and python3 with venv. "
    "Default: python:3.X-slim, for the Python on this machine.",
    **_IMAGE,
)
@click.option(
    "--variant",
    help="The model runtime to install. Default: by the predictor's type and compute.gpu; "
    "a Python predictor gets onnx-cpu.",
    type=choice_type("python", "onnx-cpu", "onnx-gpu", "tensorflow"),
)
@click.option(
    "--extra",
    "extras",
    help="Install this extra of Cortex Serve, besides those that the spec needs. May be repeated.",
    type=choice_type(*sorted([*_EXTRAS, *plugins.EXTRAS])),
    multiple=True,
)
@click.option(
    "--builder",
    help="The program that builds the image. Default: the first of these that works.",
    type=choice_type("docker", "podman", "buildah"),
)
@click.option("--no-build", is_flag=True, help="Write the build context, and do not build it.")
@_api_option
@cache_dir_option
def image(target: str | None, api: str | None, cache_dir: str | None, **flags: Any) -> None:
    """Build a container image with a project, its requirements and its local models.

    TARGET is a project folder (default: this one), or anything else on this machine that
    `cortex serve` takes. It prints the image's tag, or the context's folder if none was built.
    """
    options = load_options(target, {"api": api, "cache_dir": cache_dir})
    with exit_on_error():
        made = make_image(options, ImageOptions(**flags))
    click.echo(made)


def _require_utf8(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise click.BadParameter(f"{text!a} is not UTF-8")
    return text


def _variables(given: tuple[str, ...]) -> dict[str, str]:
    """Parse the values of --env. Secrets are refused, as the manifests would show them."""
    variables = {}
    for name, equals, value in (_require_utf8(text).partition("=") for text in given):
        if not equals or not re.fullmatch(r"[A-Za-z_]\w{0,252}", name, re.ASCII):
            raise ValueError("expected NAME=VALUE, such as AWS_REGION=eu-west-1")
        if _SECRET_VARIABLES.fullmatch(name) or _URL_WITH_PASSWORD.search(value):
            raise ValueError(f"{name} would be printed; put it in a Secret, for --secret")
        variables[name] = value
    return variables


def _job_command(text: str) -> JobCommand:
    """Parse the value of --job as the pod will, so that a mistake is reported now."""
    try:
        words = shlex.split(_require_utf8(text))
        flags = submit.make_context("submit", words[:], help_option_names=[]).params
    except ValueError as error:
        raise ValueError(str(error).lower()) from None
    except click.UsageError as error:
        raise ValueError(error.format_message()) from None
    if flags["target"] or flags["detach"]:
        raise ValueError("expected only flags of `cortex job submit`, and no --detach")
    inputs, output = flags["inputs"], flags["output"]
    if bool(inputs) != bool(output):
        raise ValueError("give both --input and --output")
    if output and not (urls.is_s3(output) and all(map(urls.is_remote, inputs))):
        raise ValueError("a pod has no files of yours; give s3:// URLs")
    if any(urls.is_web(url) and urls.shown(url) != url for url in inputs):
        raise ValueError("the password or query of --input would be printed; copy it to S3")
    if output and not urls.split(output)[1]:
        raise ValueError("give --output a prefix in the bucket")
    return JobCommand(tuple(words), output, flags["workers"])


@click.command()
@click.argument("target", required=False)
@click.option(
    "--image",
    help="The image that the pods run, in place of any predictor.image.",
    required=True,
    **_IMAGE,
)
@click.option(
    "--spec",
    help="The spec that the pods serve: the URL that `cortex push` printed, or a path in the "
    "image. Default: the one that `cortex image` put into the image.",
    **_matching(r"([sS]3a?://[^/]+)?/[ -~]{1,1024}", "an s3:// URL, or a path in the image", "URL"),
)
@click.option(
    "--namespace",
    help="The namespace of the objects. Default: kubectl's.",
    **_matching(_LABEL, _NAME_RULE, "NAME"),
)
@click.option(
    "--secret",
    help="A Secret whose keys become environment variables, such as CORTEX_API_KEYS. "
    "Default: <api>-keys, if that exists.",
    **_matching(_NAME, _NAME_RULE, "NAME"),
)
@click.option(
    "--service-account",
    help="The pods' service account, which may carry an IAM role. Default: the namespace's.",
    **_matching(_NAME, _NAME_RULE, "NAME"),
)
@click.option(
    "--env",
    "variables",
    help="Set an environment variable in the containers. Known keys and tokens, and URLs with a "
    "password, are refused: use --secret. May be repeated.",
    multiple=True,
    callback=parsed_by(_variables),
    metavar="NAME=VALUE",
)
@click.option(
    "--keda",
    help="Scale with KEDA on requests in flight or on the queue's length, as the Prometheus at "
    "this URL reports them. Default: scale on CPU.",
    **_matching(r"https?://[\w.:\[\]-]{1,260}(/[!-~]{0,1024})?", "a URL with no password", "URL"),
)
@click.option(
    "--gateway",
    help="The Gateway that a TrafficSplitter's route joins. Default: gateway.",
    **_matching(rf"({_LABEL}/)?{_NAME}", _NAME_RULE, "[NAMESPACE/]NAME"),
)
@click.option(
    "--no-sidecar",
    help="Run a SavedModel in the API's own container, and not in a TF Serving beside it.",
    is_flag=True,
)
@click.option(
    "--job",
    help="Print only a Job, which runs `cortex job submit` with these flags. "
    "For a task, give '' or its --config.",
    callback=parsed_by(_job_command),
    metavar="FLAGS",
)
@click.option("--api", help="Print only this API or TrafficSplitter. Default: all.", metavar="NAME")
@cache_dir_option
def manifests(target: str | None, api: str | None, cache_dir: str | None, **flags: Any) -> None:
    """Print Kubernetes YAML for every API in a project. It needs no cluster.

    With an s3:// --spec, it reads that spec, which is what the pods will serve. Otherwise it reads
    TARGET: a project folder (default: this one), or anything else that `cortex serve` takes.
    """
    options = load_options(target, {"api": api, "cache_dir": cache_dir})
    with exit_on_error():
        text = render_manifests(options, ClusterOptions(**flags))
    click.echo(text, nl=False)
