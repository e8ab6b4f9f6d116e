"""The gate's way to `/predict`, for a process that may not have imported NumPy yet."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cortex.core.api import Api
    from cortex.lib.examples import Example, ExampleResult
    from cortex.models.version import Revision


def rehearse(
    api: "Api", example: "Example", candidate: "Revision | None" = None
) -> "ExampleResult":
    from cortex.core.dry_run import dry_run

    return dry_run(api, example, candidate)
