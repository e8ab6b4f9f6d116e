"""Third-party clients and servers, each in an environment of its own: their pins conflict."""

import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from scripts.install import install_with_uv

ROOT = Path(__file__).parents[1]
HOME = ROOT / ".tools/clients"
_RUNTIME = ["grpcio==1.86.1", "protobuf==6.33.6", "numpy==2.4.6"]
REQUIREMENTS = {
    "tritonclient": ["tritonclient[grpc,http]==2.75.0", *_RUNTIME],
    "kserve": ["kserve==0.21.0"],
    "ovmsclient": ["ovmsclient==2023.1", "protobuf==7.37.1", "numpy==2.4.6"],
    "mlserver": ["mlserver==1.7.1", "requests", *_RUNTIME],
    "mlserver-host": ["--editable", f"{ROOT}[mlserver,fast]", "mlserver==1.7.1", *_RUNTIME],
    "seldon": [
        *("seldon-core==1.17.1", "protobuf==3.20.3", "grpcio==1.86.1"),
        *("numpy==1.26.4", "flask==2.2.5"),
    ],
}


def program(environment, name="python"):
    """Installs the environment first, unless that is done. The pins are for Python 3.11."""
    folder, wanted = HOME / environment, REQUIREMENTS[environment]
    python, record = folder / "bin/python", folder / "installed.txt"
    HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / f"{environment}.lock"):
        if not record.exists() or record.read_text().splitlines() != wanted:
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            if not install_with_uv(python, wanted):
                subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
            record.write_text("\n".join(wanted))
    return folder / "bin" / name
