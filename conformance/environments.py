"""Third-party clients and servers, each in an environment of its own: their pins conflict."""

from pathlib import Path

from filelock import FileLock

from scripts.install import ensure_environment

ROOT = Path(__file__).parents[1]
HOME = ROOT / ".tools/clients"
_RUNTIME = ["grpcio==1.86.1", "protobuf==6.33.6", "numpy==2.4.6"]
REQUIREMENTS = {
    "tritonclient": ["tritonclient[grpc,http]==2.75.0", *_RUNTIME],
    "kserve": ["kserve==0.21.0"],
    "ovmsclient": ["ovmsclient==2023.1", "protobuf==7.37.1", "numpy==2.4.6"],
    "mlserver": ["mlserver==1.7.1", "requests", *_RUNTIME],
    "mlserver-host": ["--editable", f"{ROOT}[mlserver,fast]", "mlserver==1.7.1", *_RUNTIME],
    "transformers": ["-e", f"{ROOT}[transformers,fast]", "torch==2.13.0"],
    "sentence-transformers": ["torch==2.13.0", "sentence-transformers", "av", "pillow"],
    "duckdb": ["duckdb==2.0.1"],
    "spark": ["pyspark==4.3.0", "numpy==2.4.6"],
    "seldon": [
        *("seldon-core==1.17.1", "protobuf==3.20.3", "grpcio==1.86.1"),
        *("numpy==1.26.4", "flask==2.2.5"),
    ],
}


def program(environment, name="python"):
    """Installs the environment first, unless that is done. The pins are for Python 3.11."""
    HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / f"{environment}.lock"):
        assert ensure_environment(HOME / environment, REQUIREMENTS[environment])
    return HOME / environment / "bin" / name
