"""`cortex image`."""

from pathlib import Path
from typing import Any

import click

from cortex.cli.options import exit_on_error, image_name, path, read_options, target_options

_EXTRAS = ("fsspec", "mlflow", "mlserver", "openvino", "otel", "parquet", "protoc", "sklearn")


def _one_of(*choices: str) -> Any:
    return click.Choice(choices, case_sensitive=False)


@click.command()
@click.argument("target", required=False)
@click.option("--tag", "-t", callback=image_name, help="Default: the API's name.", metavar="IMAGE")
@click.option(
    "--bake-model", is_flag=True, help="Also fetch models in S3 or elsewhere. Local ones always go."
)
@click.option("--output", "-o", help="For the context. Default: .cortex-image.", metavar="DIR")
@click.option(
    "--base", callback=image_name, help="Default: python:3.X-slim, as here.", metavar="IMAGE"
)
@click.option(
    "--variant",
    type=_one_of("python", "onnx-cpu", "onnx-gpu", "tensorflow"),
    help="Default: by the predictor's type and compute.gpu.",
)
@click.option(
    "--extra",
    type=_one_of(*_EXTRAS),
    multiple=True,
    help="Beyond those that the spec needs. May be repeated.",
)
@click.option(
    "--builder", type=_one_of("docker", "podman", "buildah"), help="Default: the first that works."
)
@click.option("--no-build", is_flag=True, help="Only write the context.")
@target_options
def image(target: str | None, **flags: Any) -> None:
    """Write a build context with the project and its requirements, and build it.

    TARGET is a project folder (default: this one), or anything else on this machine that
    `cortex serve` takes. It prints the image's tag, or the context's folder if none was built.
    """
    from cortex.tools.deploy.image import ImageOptions, make_image

    options = ImageOptions(
        output=path(flags["output"]) or Path.cwd() / ".cortex-image",
        tag=flags["tag"],
        base=flags["base"],
        variant=flags["variant"],
        extras=flags["extra"],
        bakes_models=flags["bake_model"],
        builder=flags["builder"],
        builds=not flags["no_build"],
    )
    with exit_on_error():
        made = make_image(read_options(target, flags), options)
    click.echo(made)
