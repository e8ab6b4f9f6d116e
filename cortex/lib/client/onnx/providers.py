"""Chooses execution providers."""

from collections.abc import Sequence

from cortex.config.spec import Provider
from cortex.lib.errors import ModelError
from cortex.lib.wording import listing, quote

_SUFFIX = "ExecutionProvider"
CPU = "CPU" + _SUFFIX
CUDA = "CUDA" + _SUFFIX
# TensorRT and CoreML are left to be asked for: one takes minutes to start, and one may round.
_GPUS = (CUDA, "ROCM" + _SUFFIX, "MIGraphX" + _SUFFIX, "Dml" + _SUFFIX)


def choose_providers(configured: Sequence[Provider], available: Sequence[str]) -> list[Provider]:
    """The configured ones, by full or short name; or else the first GPU, with the CPU behind it."""
    if not configured:
        gpus = [name for name in _GPUS if name in available]
        return [(name, {}) for name in (*gpus[:1], CPU)]
    by_short_name = {_short(name): name for name in available}
    for name, _ in configured:
        if _short(name) not in by_short_name:
            raise ModelError(
                f"predictor.providers: the installed ONNX Runtime has no {quote(name)}, only "
                f"{listing(available)}; for CUDA, replace onnxruntime with onnxruntime-gpu"
            )
    return [(by_short_name[_short(name)], options) for name, options in configured]


def _short(name: str) -> str:
    return name.strip().lower().removesuffix(_SUFFIX.lower())
