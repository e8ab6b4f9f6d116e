"""`cortex manifests`."""

import re
import shlex
from collections.abc import Callable
from typing import Any

import click

from cortex.cli.job import submit
from cortex.cli.options import exit_on_error, image_name, read_options, target_options
from cortex.lib.log import logger
from cortex.tools.deploy.kubernetes.options import ClusterOptions, JobOrder

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME = rf"{_LABEL}(\.{_LABEL}){{0,2}}"
# The variables in which Cortex Serve and its libraries take secrets.
_KEYS = re.compile(
    r"CORTEX_(API_KEYS|ADMIN_KEY)|HF_TOKEN|HUGGING_FACE_HUB_TOKEN|OTEL_EXPORTER_OTLP_(\w+_)?HEADERS"
    r"|AWS_(SECRET_ACCESS_KEY|(SESSION|SECURITY|CONTAINER_AUTHORIZATION)_TOKEN)"
    r"|AZURE_(STORAGE_)?(ACCOUNT_KEY|SAS_TOKEN|CONNECTION_STRING|CLIENT_SECRET)"
)
_URL_WITH_PASSWORD = re.compile(r"://[^/@:\s]*:[^/@\s]+@")


def _like(pattern: str, example: str) -> Callable[..., str | None]:
    def callback(
        context: click.Context, parameter: click.Parameter, text: str | None
    ) -> str | None:
        if text is not None and not re.fullmatch(pattern, text := text.strip(), re.ASCII):
            raise click.BadParameter(f"expected {example}, got {text!r}")
        return text

    return callback


def _name(
    flag: str, help: str, pattern: str = _NAME, metavar: str = "NAME"
) -> Callable[[Any], Any]:
    callback = _like(pattern, 'a name of small letters, digits and "-"')
    return click.option(flag, callback=callback, help=help, metavar=metavar)


def _text(given: str) -> str:
    if re.search("[\ud800-\udfff]", given):
        raise click.BadParameter(f"{given!a} is not UTF-8")
    return given


def _variables(
    context: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    variables = {}
    for name, sign, value in (_text(each).partition("=") for each in given):
        if not sign or not re.fullmatch(r"[A-Za-z_]\w{0,252}", name, re.ASCII):
            raise click.BadParameter("expected NAME=VALUE, such as AWS_REGION=eu-west-1")
        if _KEYS.fullmatch(name) or _URL_WITH_PASSWORD.search(value):
            raise click.BadParameter(f"{name} would be printed; put it in a Secret, for --secret")
        variables[name] = value
    return variables


def _order(context: click.Context, parameter: click.Parameter, text: str | None) -> JobOrder | None:
    """Read as the pod will read it, so that a mistake is told here."""
    from cortex.lib.storage import urls

    if text is None:
        return None
    try:
        words = shlex.split(_text(text))
        flags = submit.make_context("submit", words[:], help_option_names=[]).params
    except ValueError as error:
        raise click.BadParameter(str(error).lower()) from None
    except click.UsageError as error:
        raise click.BadParameter(error.format_message()) from None
    if flags["target"] or flags["detach"]:
        raise click.BadParameter("expected only flags of `cortex job submit`, and no --detach")
    inputs, output = flags["inputs"], flags["output"]
    if bool(inputs) != bool(output):
        raise click.BadParameter("give both --input and --output")
    if output and not (urls.is_s3(output) and all(map(urls.is_remote, inputs))):
        raise click.BadParameter("a pod has no files of yours; give s3:// URLs")
    if any(urls.is_web(each) and urls.shown(each) != each for each in inputs):
        raise click.BadParameter("the password or query of --input would be printed; copy it to S3")
    if output and not urls.split(output)[1]:
        raise click.BadParameter("give --output a prefix in the bucket")
    return JobOrder(tuple(words), output, flags["workers"])


@click.command()
@click.argument("target", required=False)
@click.option("--image", required=True, callback=image_name, help="To run.", metavar="IMAGE")
@click.option(
    "--spec",
    callback=_like(r"([sS]3a?://[^/]+)?/[ -~]{1,1024}", "an s3:// URL, or a path in the image"),
    help="As `cortex push` printed it. Default: the one that `cortex image` baked in.",
    metavar="URL",
)
@_name("--namespace", "Default: kubectl's.", _LABEL)
@_name("--secret", "Its keys become variables. Default: API-keys, if that exists.")
@_name("--service-account", "For the pods, as for an IAM role.")
@click.option(
    "--env",
    "variables",
    multiple=True,
    callback=_variables,
    help="For the containers. May be repeated.",
    metavar="NAME=VALUE",
)
@click.option(
    "--keda",
    callback=_like(r"https?://[\w.:\[\]-]{1,260}(/[!-~]{0,1024})?", "a URL with no password"),
    help="Scale on requests in flight or queue depth, from this Prometheus.",
    metavar="URL",
)
@_name("--gateway", "For a TrafficSplitter's route.", rf"({_LABEL}/)?{_NAME}", "[NAMESPACE/]NAME")
@click.option("--no-sidecar", is_flag=True, help="Run a SavedModel in the API's own container.")
@click.option(
    "--job",
    callback=_order,
    help="Print only a Job, which runs `cortex job submit` with these flags.",
    metavar="FLAGS",
)
@target_options
def manifests(target: str | None, **flags: Any) -> None:
    """Print Kubernetes YAML for every API in a project.

    With an s3:// --spec, that spec is read, as the pods will serve it. Otherwise TARGET is: a
    project folder (default: this one), or anything else that `cortex serve` takes.
    """
    from cortex.lib.storage import urls
    from cortex.tools.deploy.kubernetes.manifests import manifests

    spec = flags["spec"]
    if target and urls.is_s3(target) and target.lower().endswith((".json", ".yaml", ".msgpack")):
        spec = spec or target
    options = ClusterOptions(
        spec=spec,
        prometheus=flags["keda"],
        has_sidecar=not flags["no_sidecar"],
        **{name: flags[name] for name in ("image", "namespace", "secret", "service_account")},
        **{name: flags[name] for name in ("variables", "gateway", "job")},
    )
    with exit_on_error():
        if spec and urls.is_s3(spec):
            if target not in (None, spec):
                logger.info("TARGET is not read, as the pods will serve %s", spec)
            target = spec
        text = manifests(read_options(target, flags), options)
        if not spec:
            logger.info("with no --spec, %s must be one that `cortex image` built", options.image)
    click.echo(text, nl=False)
