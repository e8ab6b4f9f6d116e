"""What a runner borrows from `/predict`. Only a runner imports the protocol's code."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from cortex.config.spec import ApiSpec
from cortex.jobs.runner.orders import Translation
from cortex.serve.rehearsal import rehearse

if TYPE_CHECKING:
    from cortex.core.context import Body


def _body(
    data: bytes, stored: Mapping[str, str], spec: ApiSpec
) -> tuple["Body", Mapping[str, str]]:
    from cortex.core.bodies import HttpBody

    return HttpBody(data, stored, spec), stored


TRANSLATION = Translation(rehearse, _body)
