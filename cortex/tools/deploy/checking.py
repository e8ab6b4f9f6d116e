"""Runs `cortex check` on a copy of just what is to be sent, so that what it lacks is missed."""

import subprocess
import sys
import tempfile
from pathlib import Path

from cortex.config.options import LoadOptions
from cortex.core.project import export_dotenv
from cortex.lib.errors import StartError
from cortex.lib.log import logger
from cortex.lib.storage.local import link_or_copy, translate_os_errors
from cortex.tools.deploy.shipment import Parcel, Shipment, lay_out
from cortex.tools.deploy.stored_spec import LAID_OUT, stored_spec

# These would make it load something else than the copy.
_REDIRECTIONS = ("CORTEX_API_NAME", "CORTEX_PROJECT_DIR", "CORTEX_MODEL_DIR", "CORTEX_PYTHON_PATH")


def check_shipment(shipment: Shipment, options: LoadOptions) -> None:
    """Each API in a process of its own. Raises StartError."""
    variables = {name: x for name, x in options.variables.items() if name not in _REDIRECTIONS}
    export_dotenv(Path(shipment.target.folder, ".env"), variables)
    flags = [f"--cache-dir={options.cache_dir}"]
    flags += ["--install"] * options.install + ["--allow-pickle"] * options.allow_pickle
    with translate_os_errors(options.cache_dir):
        options.cache_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="push-", dir=options.cache_dir) as folder:
            lay_out(shipment, Path(folder), _link)
            spec = stored_spec(shipment, LAID_OUT).write_in(Path(folder))
            for name in (api.spec.name for api in shipment.apis):
                logger.info("checking %s", name)
                command = [sys.executable, "-m", "cortex", "check", str(spec), f"--api={name}"]
                if subprocess.call([*command, *flags], cwd=folder, env=variables, stdout=2):
                    raise StartError(
                        f"{name} has not passed, and nothing was uploaded. The check sees only the "
                        "files that are sent, with local models outside the project; "
                        "--no-check goes without it"
                    )


def _link(parcel: Parcel, folder: Path) -> None:
    for entry in parcel.files:
        link_or_copy(Path(entry.url), folder / entry.name)
