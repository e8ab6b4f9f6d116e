"""Which image a project's APIs start from, and which extras they need on top."""

import re
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata

from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.tools.deploy.apis import list_versions, model_sources, runtime_of
from cortex.tools.deploy.cluster_keys import read_cluster_keys
from cortex.tools.deploy.shipment import Shipment


def needs_of(shipment: Shipment, cache: DownloadCache) -> tuple[list[str], set[str]]:
    """A Python predictor gets ONNX Runtime too: the core install has it, so it may go unlisted."""
    variants, extras = set(), set()
    for api in shipment.apis:
        predictor, runtime = api.spec.predictor, runtime_of(api.spec, cache)
        if runtime.name == "tensorflow" and not predictor.tf_serving:
            variants.add("tensorflow")
        elif runtime.name == "onnx" and read_cluster_keys(api).compute.gpu:
            variants.add("onnx-gpu")
        elif runtime.name != "tensorflow":
            variants.add("onnx-cpu")
        fetched = [url for url, _ in model_sources(api.spec) if url not in shipment.models]
        needs = {
            "fsspec": any(urls.scheme(url) in ("gs", "az", "hf") for url in fetched),
            "protoc": predictor.code and predictor.code.protobuf_path,
        }
        extras |= {name for name, is_needed in needs.items() if is_needed}
        if predictor.convention and predictor.convention.extra:
            extras.add(predictor.convention.extra)
        if runtime.name not in ("python", "tensorflow"):  # TensorFlow has an image of its own
            extras |= runtime.extras(())
        if runtime.is_pickle and not predictor.code:
            logger.warning(
                "%s is a pickle: run the image with CORTEX_ALLOW_PICKLE=true", api.spec.name
            )
            listed = list_versions(api.spec, *model_sources(api.spec)[0], cache)
            extras.update(*(runtime.extras(each[-1].names) for each in listed.values()))
    if "onnx-gpu" in variants:
        variants.discard("onnx-cpu")
    return sorted(variants) or ["onnx-cpu"], extras


def requirements_of(extras: Iterable[str]) -> list[str]:
    """By name, as `cortex-serve[extra]` would also bring the ONNX Runtime for CPUs."""
    listed = metadata.requires("cortex-serve") or ()
    found = (re.fullmatch(r"""(.+?) *; extra == ["'](\w+)["']""", line) for line in listed)
    return sorted({_pinned(match[1]) for match in found if match and match[2] in extras})


def _pinned(requirement: str) -> str:
    """A pickle needs the scikit-learn that wrote it, which is likely to be the one that is here."""
    with suppress(metadata.PackageNotFoundError):
        if requirement.startswith("scikit-learn"):
            return f"scikit-learn=={metadata.version('scikit-learn')}"
    return requirement
