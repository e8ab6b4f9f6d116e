"""Installs each peer, and an earlier commit, in an environment of its own."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from scripts.install import ensure_environment

ROOT = Path(__file__).parents[1]
HOME = ROOT / ".tools/peers"
_FAST_JSON = ["orjson==3.13.0", "pysimdjson==7.0.2"]
_FAST_UVICORN = ["uvicorn[standard]==0.58.0"]
_MLSERVER = ["mlserver==1.7.1", *_FAST_UVICORN]
REQUIREMENTS = {
    "recipe": ["flask==3.1.3", "waitress==3.0.2", "datadog==0.56.0"],
    "fastapi": ["fastapi==0.168.4", *_FAST_UVICORN, *_FAST_JSON],
    "mlserver": _MLSERVER,
    "mlserver-tabular": [*_MLSERVER, "mlserver-sklearn==1.7.1", "mlserver-xgboost==1.7.1"],
    "bentoml": ["bentoml==1.4.40", *_FAST_UVICORN],
    "litserve": ["litserve==0.2.19", *_FAST_UVICORN],
    "mosec": ["mosec==0.9.8", *_FAST_JSON],
    # Infinity does not start with later versions of the last five.
    "infinity": [
        *("infinity-emb[server,torch,optimum]==0.0.78", "torch==2.13.0"),
        *("transformers<4.49", "sentence-transformers<4", "optimum<2", "click<8.2", "pyarrow<21"),
    ],
    "fastembed": ["fastembed==0.10.0"],
}


def program(peer, name="python"):
    return HOME / peer / "bin" / name


def install(peer, more=()):
    """Install the peer, with any more packages, unless that is done already."""
    if not _ensure(HOME / peer, [*REQUIREMENTS[peer], *more]):
        sys.exit(f"could not install {peer} in {HOME / peer}")


def install_earlier(revision):
    """Install an earlier commit, unless that is done already, and return its `cortex` program."""
    git = ["git", "-C", ROOT]
    lookup = [*git, "rev-parse", "--verify", "--quiet", "--short", f"{revision}^{{commit}}"]
    if not (commit := subprocess.run(lookup, stdout=subprocess.PIPE, text=True).stdout.strip()):
        sys.exit(f'--before: expected a commit of this repository, got "{revision}"')
    source, environment = (ROOT / ".tools/before" / commit / name for name in ("source", "venv"))
    source.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output([*git, "archive", commit])
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    if not _ensure(environment, [f"{source}[fast]"]):
        sys.exit(f"could not install the commit {commit}")
    return environment / "bin/cortex"


def _ensure(folder, requirements):
    """Make an environment with those packages, and the ONNX Runtime that Cortex Serve has."""
    return ensure_environment(folder, [*requirements, f"onnxruntime=={version('onnxruntime')}"])
