from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.spec.document import Document
from cortex.lib.storage.cache import DownloadCache


def find(url: str, cache: DownloadCache) -> tuple[str, Document] | None:
    return None


def with_model_list(spec: ApiSpec, config: bytes) -> ApiSpec:
    raise NotImplementedError
