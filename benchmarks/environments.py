"""Installs each peer in an environment of its own."""

import sys
from importlib.metadata import version
from pathlib import Path

from scripts.install import ensure_environment

HOME = Path(__file__).parents[1] / ".tools/peers"
_FAST_JSON = ["orjson==3.13.0", "pysimdjson==7.0.2"]
_FAST_UVICORN = ["uvicorn[standard]==0.58.0"]
REQUIREMENTS = {
    "recipe": ["flask==3.1.3", "waitress==3.0.2", "datadog==0.56.0"],
    "fastapi": ["fastapi==0.168.4", *_FAST_UVICORN, *_FAST_JSON],
    "mlserver": ["mlserver==1.7.1", *_FAST_UVICORN],
    "bentoml": ["bentoml==1.4.40", *_FAST_UVICORN],
    "litserve": ["litserve==0.2.19", *_FAST_UVICORN],
    "mosec": ["mosec==0.9.8", *_FAST_JSON],
}


def program(peer, name="python"):
    return HOME / peer / "bin" / name


def install(peer):
    """With the ONNX Runtime that Cortex Serve has. Does nothing if that is done already."""
    wanted = [*REQUIREMENTS[peer], f"onnxruntime=={version('onnxruntime')}"]
    if not ensure_environment(HOME / peer, wanted):
        sys.exit(f"could not install {peer}; --servers can leave it out")
