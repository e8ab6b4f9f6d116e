"""Installs packages where pip would find them, with uv if it can, which is several times faster.

    .venv/bin/python scripts/install.py --editable '.[test]'

uv reads none of pip's configuration, so that is translated. pip does the work if it has a setting
that is not known here, if uv is not to be had, or if uv fails. This runs before anything is
installed, so it imports only the standard library.
"""

import ast
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

UV = Path(sys.executable).with_name("uv")
PIP = [sys.executable, "-m", "pip"]

TRANSLATED = {
    "cert": "SSL_CERT_FILE",
    "constraint": "UV_CONSTRAINT",
    "default-timeout": "UV_HTTP_TIMEOUT",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "index-url": "UV_INDEX_URL",
    "retries": "UV_HTTP_RETRIES",
    "timeout": "UV_HTTP_TIMEOUT",
    "trusted-host": "UV_INSECURE_HOST",
}
# These have no say in what is installed, or from where.
IGNORED = {
    "break-system-packages",
    "cache-dir",
    "disable-pip-version-check",
    "no-cache-dir",
    "no-color",
    "no-input",
    "progress-bar",
    "quiet",
    "require-virtualenv",
    "root-user-action",
}


def pip_settings():
    """Those that `pip install` acts on, from its files and the environment."""
    loud = os.environ | {"PIP_QUIET": "0"}  # or it would list nothing
    listed = subprocess.check_output([*PIP, "config", "list"], env=loud, text=True)
    sections = {"global": {}, "install": {}, ":env:": {}}  # each overrides the one before
    for line in listed.splitlines():
        key, _, value = line.partition("=")
        section, _, name = key.partition(".")
        if section in sections and (value := ast.literal_eval(value)):
            sections[section][name] = value
    return {name: value for section in sections.values() for name, value in section.items()}


def uv_environment():
    """The variables under which uv does as pip would, or None if there are none."""
    settings = pip_settings()
    if settings.keys() - TRANSLATED.keys() - IGNORED:
        return None
    variables = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    variables |= {
        "UV_NO_CONFIG": "1",
        "UV_SYSTEM_CERTS": "1",
        "UV_INDEX_STRATEGY": "unsafe-best-match",  # pip's: the best version on any index
    }
    if "UV_CACHE_DIR" in os.environ:
        variables["UV_CACHE_DIR"] = os.environ["UV_CACHE_DIR"]
    for name, value in settings.items():
        if name == "cert":
            variables[TRANSLATED[name]] = value
        elif name in TRANSLATED:
            variables[TRANSLATED[name]] = ("," if name == "find-links" else " ").join(value.split())
    return variables


def run_uv(command, **options):
    """Runs a command that is uv, or calls it. Returns whether that worked."""
    variables = uv_environment()
    if variables is None:
        return False
    if not UV.exists():  # the package's test needs that pip's --python
        subprocess.run([*PIP, "install", "--quiet", "--only-binary=:all:", "uv", "pip>=22.3"])
    return UV.exists() and subprocess.run(command, env=variables, **options).returncode == 0


def install_with_uv(python, arguments):
    """Returns whether that worked. Nothing is compiled to bytecode."""
    return run_uv([UV, "pip", "install", "--quiet", "--python", python, *arguments])


def ensure_environment(folder, wanted):
    """Makes one that holds just those, unless that is done. Returns whether it is there."""
    python, record = folder / "bin/python", folder / "installed.txt"
    if record.exists() and record.read_text().splitlines() == wanted:
        return True
    print(f"installing in {folder}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
    # Only pip looks where a build of PyTorch for CPUs may have been put.
    by_pip = any(each.startswith("torch==") for each in wanted)
    is_done = not by_pip and install_with_uv(python, ["--compile-bytecode", *wanted])
    if is_done or not subprocess.run([python, "-m", "pip", "install", "-q", *wanted]).returncode:
        record.write_text("\n".join(wanted))
    return record.exists()


def compile_packages():
    """Where Python may not write bytecode, each process would compile what it imports anew.

    The packages' own tests are half of the work. Like pip, this passes over what does not compile.
    """
    command = [sys.executable, "-m", "compileall", "-qq", "-j0", "-x", "site-packages/.*/tests/"]
    subprocess.run([*command, sysconfig.get_path("purelib")], stderr=subprocess.DEVNULL)


def main(arguments):
    if install_with_uv(sys.executable, arguments):
        compile_packages()
        return 0
    print("installing with pip, as uv cannot", flush=True)
    return subprocess.run([*PIP, "install", "--quiet", *arguments]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
