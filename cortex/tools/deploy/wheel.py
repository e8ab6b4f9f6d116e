"""Packs the running Cortex Serve as a wheel, so that an image has the very same one."""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

import cortex

_PACKAGES = ("cortex", "cortex_internal")
_WHEEL = "Wheel-Version: 1.0\nGenerator: cortex\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(folder: Path) -> str:
    """Gives its name. The same files give the same bytes, so a builder's cache holds."""
    installed, top = metadata.distribution("cortex-serve"), Path(cortex.__file__).parents[1]
    stem = f"cortex_serve-{installed.version}"
    files = {
        path.relative_to(top).as_posix(): path.read_bytes()
        for package in _PACKAGES
        for path in sorted((top / package).rglob("[!.]*"))
        if path.is_file() and path.suffix != ".pyc"
    }
    about = {
        "METADATA": installed.read_text("METADATA") or installed.read_text("PKG-INFO"),
        "entry_points.txt": installed.read_text("entry_points.txt"),
        "WHEEL": _WHEEL,
    }
    files |= {f"{stem}.dist-info/{name}": str(text).encode() for name, text in about.items()}
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[record] = "".join([*lines, f"{record},,\n"]).encode()
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = (0o100755 if name.endswith(".sh") else 0o100644) << 16
            wheel.writestr(member, data, zipfile.ZIP_DEFLATED)
    return path.name


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
