"""Compiles a project's `protobuf_path`, whose one method is what the predictor answers."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from cortex.core.predictor.base import user_code
from cortex.lib.errors import UserCodeError
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.wording import listing, quote

_METHOD = "Predict"
_TIMEOUT = 60


def compile_service(project: Path, path: str, cache_dir: Path) -> Any:
    """Compile a service and return its `_pb2` module, which the project can then import too."""
    file = project / path
    if not file.is_file():
        raise UserCodeError(f"the project has no file {quote(path)} (predictor.protobuf_path)")
    if importlib.util.find_spec("grpc_tools") is None:
        raise UserCodeError(
            "predictor.protobuf_path needs a compiler: "
            f"{sys.executable} -m pip install 'cortex-serve[protoc]'"
        )
    with translate_os_errors(cache_dir):
        folder = _compiled(file, project, cache_dir / "protobuf")
    sys.path.append(str(folder))
    with user_code(f"importing what was compiled from {path}"):
        module = importlib.import_module(f"{file.stem.replace('-', '_')}_pb2")
    methods = [x.name for each in module.DESCRIPTOR.services_by_name.values() for x in each.methods]
    if methods != [_METHOD]:
        raise UserCodeError(
            f"{path} must have one service with one method, {_METHOD}; it has {listing(methods)}"
        )
    return module


def _compiled(file: Path, project: Path, home: Path) -> Path:
    """Compile a file into a folder that is named for its content, so that workers can share it."""
    home.mkdir(parents=True, exist_ok=True)
    fresh = Path(tempfile.mkdtemp(dir=home))
    try:
        names = [file.name]
        for name in names:  # the list grows by the project's files that each one imports
            for each in _protoc(name, file.parent, project, fresh):
                is_ours = any((root / each).is_file() for root in (file.parent, project))
                names += [each] if is_ours and each not in names else []
        files = sorted(fresh.rglob("*.py"))
        folder = home / hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:32]
        try:
            os.rename(fresh, folder)
        except OSError:
            if not folder.is_dir():
                raise
        return folder
    finally:
        shutil.rmtree(fresh, ignore_errors=True)


def _protoc(name: str, folder: Path, project: Path, into: Path) -> list[str]:
    """Compile one file, and return the names of the files that it imports."""
    from google.protobuf.descriptor_pb2 import FileDescriptorSet  # slow to import

    outputs = [f"--python_out={into}", f"--grpc_python_out={into}", f"-o{into / 'set'}"]
    roots = [f"-I{root}" for root in dict.fromkeys([folder, project])]
    source = folder / name if (folder / name).is_file() else project / name
    command = [sys.executable, "-m", "grpc_tools.protoc", *roots, *outputs, str(source)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=into, timeout=_TIMEOUT)
    if done.returncode:
        raise UserCodeError(f"{name} cannot be compiled:\n{done.stderr.strip()}")
    return list(FileDescriptorSet.FromString((into / "set").read_bytes()).file[0].dependency)
