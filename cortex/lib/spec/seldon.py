from collections.abc import Mapping

from cortex.lib.spec import schema
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.spec.document import Document


def find(
    url: str, class_name: str | None, environ: Mapping[str, str]
) -> tuple[str, Document] | None:
    return None


def settle(spec: ApiSpec, entry: schema.Entry, environ: Mapping[str, str]) -> ApiSpec:
    return spec
