"""Imports the user's code and its `.proto`, and gathers all that a predictor is built from."""

import copy
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from cortex.config.predictor_spec import CodeSpec
from cortex.config.spec import ApiSpec
from cortex.core.dependencies import first_package_folder
from cortex.core.payloads.annotations import declared_signature
from cortex.core.predictor.base import OnThread, Predictor, user_code
from cortex.core.project import Project
from cortex.lib.client.clients import ModelClient
from cortex.lib.client.runtimes import RUNTIMES
from cortex.lib.errors import PICKLE_WARNING, SpecError, UserCodeError
from cortex.lib.examples import first_example, project_examples
from cortex.lib.log import advise_on_imports, logger
from cortex.lib.metrics.client import MetricsClient
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.wording import listing, quote, suggest
from cortex.models.loader import ModelOptions
from cortex.models.registry import ModelRegistry

_CLASS_NAMES = [runtime.predictor_class for runtime in RUNTIMES.values()]
_CLASSES_WITHOUT_TYPE = [x.predictor_class for x in RUNTIMES.values() if not x.code_needs_type]
_GRPC_METHOD = "Predict"  # the one method of the service in `protobuf_path`
_PROTOC_SECONDS = 60


@dataclass
class PredictorSource:
    """Holds what a predictor is built from. Its properties raise StartError."""

    spec: ApiSpec
    project: Project | None  # None if no API in the process has code
    models: ModelRegistry
    options: ModelOptions
    metrics_client: MetricsClient
    on_thread: OnThread
    job_spec: Mapping[str, object] | None
    called: Mapping[str, object] | None = None  # the APIs that it calls, by name

    @cached_property
    def names(self) -> Mapping[str, Any]:
        """Import the user's file, and return what it defines.

        It is imported as late as possible, so that it cannot upset the models' download.
        """
        code = self.spec.predictor.code
        if code is None or self.project is None:
            return {}
        _ = self.proto_module  # the code may import it
        return import_predictor(code, self.project, self.spec)

    @cached_property
    def proto_module(self) -> Any:
        """Return the module that is compiled from `protobuf_path`, or None."""
        code = self.spec.predictor.code
        if code is None or code.protobuf_path is None or self.project is None:
            return None
        return _import_proto(self.project.folder, code.protobuf_path, self.options.cache.root)

    @property
    def is_function_module(self) -> bool:
        """Tell whether the file has a plain `predict` function in place of a class."""
        spec = self.spec
        if not spec.loading.module_functions or spec.predictor.type not in (None, "python"):
            return False
        return "predict" in self.names and self.names.keys().isdisjoint(_CLASSES_WITHOUT_TYPE)

    @property
    def folder(self) -> Path | None:
        """Return the folder that has the project's examples, if there is one."""
        if self.spec.home and not self.spec.predictor.code:
            return Path(self.spec.home)
        return self.project.folder if self.project else None

    @property
    def examples_file(self) -> Path | None:
        """Return the project's file of examples for this API, if there is one."""
        name = self.spec.examples
        return project_examples(self.folder, name) if self.folder and name else None

    @cached_property
    def config(self) -> dict[str, Any]:
        """Return a copy of `predictor.config`, which user code is free to change."""
        return copy.deepcopy(dict(self.spec.predictor.config))

    @cached_property
    def base(self) -> Predictor:
        """Return the predictor without its handlers. The models must have been opened."""
        example = first_example(self.examples_file)
        client = self.models.loader.client if self.models.is_open else None
        declared = declared_signature(self.spec.predictor)
        return Predictor(
            model=self.models.single, client=client, example=lambda: example, declared=declared
        )

    def log_loaded(self, predictor: Predictor) -> Predictor:
        """Log how a predictor's calls will be run and batched, and return it.

        Raises SpecError if it cannot batch as the spec asks.
        """
        threads, batching = self.spec.predictor.threads, self.spec.batching
        has_model_client = isinstance(predictor.client, ModelClient)
        if code := self.spec.predictor.code:
            logger.info("loaded %s; calls at a time: %d", code.path, threads)
        if batching is None:
            return predictor
        if predictor.takes_batches:
            logger.info("the predictor takes batches of up to %d requests", batching.max_batch_size)
        elif batching.through_predict:
            raise SpecError("predictor.server_side_batching: it needs a predictor class")
        elif threads == 1 and has_model_client:
            logger.info(
                "no batching: it needs several calls at a time (--threads), or predict_batch"
            )
        elif not batching.is_auto and not has_model_client:
            logger.info("no batching: a Python predictor needs predict_batch")
        return predictor


def import_predictor(code: CodeSpec, project: Project, api: ApiSpec) -> Mapping[str, Any]:
    """Import the predictor's file, or load its pickle, and return what it defines."""
    folder = project.folder
    file = folder / code.path
    if not file.is_file() or file.suffix not in (".py", ".pickle"):
        others = [str(path.relative_to(folder)) for path in file.parent.glob("*.py")]
        hint = f"; {suggest(code.path, others)}" if others else ""
        raise UserCodeError(f"{code.project} has no Python file {quote(code.path)}{hint}")
    enter_project(code, project, api)
    if file.suffix == ".pickle":
        return _unpickle(file, code, project)

    # Under its own name if that is free, so that pickles and sibling modules find the same classes.
    name = file.stem
    if not name.isidentifier() or _module_file(name) != str(file):
        name = "cortex_predictor"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _expose_in_main(module)
    with user_code(f"importing {code.path}"):
        spec.loader.exec_module(module)
    return vars(module)


def enter_project(code: CodeSpec, project: Project, api: ApiSpec) -> None:
    """Make the project the working directory, and its modules importable."""
    folder = project.folder
    root = folder / (code.python_path or "")
    # An absolute path comes from Cortex's own variable, which is set even if there is no folder.
    if not root.is_dir() and not os.path.isabs(code.python_path or ""):
        raise UserCodeError(f"{code.project} has no folder {quote(code.python_path)} (python_path)")
    os.chdir(folder)
    beside_code = [] if (folder / code.path).is_dir() else [(folder / code.path).parent]
    _extend_path(
        list(dict.fromkeys([root, folder, *beside_code])), api.loading.project_before_packages
    )
    # Python read this variable before `.env` or the spec could set it.
    exported = map(os.path.abspath, filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep)))
    at = first_package_folder(sys.path)
    sys.path[at:at] = [entry for entry in exported if entry not in sys.path]
    advise_on_imports(project.not_installed)


def _unpickle(file: Path, code: CodeSpec, project: Project) -> Mapping[str, Any]:
    """Load what Cortex's deploy client wrote: a class, or objects by name."""
    if not project.allow_pickle:
        raise UserCodeError(f"{code.path} {PICKLE_WARNING}")
    import dill  # heavy

    doing = f"loading {code.path} (a pickle needs the version of Python that wrote it)"
    with user_code(doing), file.open("rb") as stream:
        loaded = dill.load(stream)
    if isinstance(loaded, type):
        return dict.fromkeys(_CLASS_NAMES, loaded)
    if not isinstance(loaded, Mapping):
        raise UserCodeError(f"{code.path} holds {quote(loaded)}, and not a predictor's class")
    return loaded


def _extend_path(folders: list[Path], before_packages: bool) -> None:
    """Add folders to the import path, and warn of the first one's modules that are shadowed."""
    position = first_package_folder(sys.path) if before_packages else len(sys.path)
    sys.path[position:position] = map(str, folders)
    for file in (*folders[0].glob("*.py"), *folders[0].glob("*/__init__.py")):
        name = file.parent.name if file.parent != folders[0] else file.stem
        if name.isidentifier() and not name.startswith("__") and _module_file(name) != str(file):
            logger.warning(
                "`import %s` gives %s, not the project's own; rename yours to import it",
                *(name, _module_file(name)),
            )


def _module_file(name: str) -> str | None:
    """Return the file that `import name` would give."""
    spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
    return spec.origin if spec else None


def _expose_in_main(module: ModuleType) -> None:
    """Let `__main__` find the module's names, as a training script's pickle looks there."""

    def find(name: str) -> object:
        if name.startswith("__") or name not in vars(module):
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return vars(module)[name]

    vars(sys.modules["__main__"])["__getattr__"] = find


def _import_proto(project: Path, path: str, cache_dir: Path) -> Any:
    """Compile a `.proto` and return its `_pb2` module, which the project can then import too."""
    file = project / path
    if not file.is_file():
        raise UserCodeError(f"the project has no file {quote(path)} (predictor.protobuf_path)")
    if importlib.util.find_spec("grpc_tools") is None:
        raise UserCodeError(
            "predictor.protobuf_path needs a compiler: "
            f"{sys.executable} -m pip install 'cortex-serve[protoc]'"
        )
    with translate_os_errors(cache_dir):
        folder = _compile_proto(file, project, cache_dir / "protobuf")
    sys.path.append(str(folder))
    with user_code(f"importing what was compiled from {path}"):
        module = importlib.import_module(f"{file.stem.replace('-', '_')}_pb2")
    methods = [x.name for each in module.DESCRIPTOR.services_by_name.values() for x in each.methods]
    if methods != [_GRPC_METHOD]:
        raise UserCodeError(
            f"{path} must have one service with one method, {_GRPC_METHOD}; "
            f"it has {listing(methods)}"
        )
    return module


def _compile_proto(file: Path, project: Path, cache: Path) -> Path:
    """Compile a file into a folder that is named for its content, so that workers can share it."""
    cache.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=cache))
    try:
        names = [file.name]
        for name in names:  # the list grows by the project's files that each one imports
            for each in _protoc(name, file.parent, project, scratch):
                is_in_project = any((root / each).is_file() for root in (file.parent, project))
                names += [each] if is_in_project and each not in names else []
        files = sorted(scratch.rglob("*.py"))
        folder = cache / hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:32]
        try:
            os.rename(scratch, folder)
        except OSError:
            if not folder.is_dir():
                raise
        return folder
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _protoc(name: str, folder: Path, project: Path, into: Path) -> list[str]:
    """Compile one file, and return the names of the files that it imports."""
    from google.protobuf.descriptor_pb2 import FileDescriptorSet  # slow to import

    outputs = [f"--python_out={into}", f"--grpc_python_out={into}", f"-o{into / 'set'}"]
    roots = [f"-I{root}" for root in dict.fromkeys([folder, project])]
    source = folder / name if (folder / name).is_file() else project / name
    command = [sys.executable, "-m", "grpc_tools.protoc", *roots, *outputs, str(source)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=into, timeout=_PROTOC_SECONDS
    )
    if done.returncode:
        raise UserCodeError(f"{name} cannot be compiled:\n{done.stderr.strip()}")
    return list(FileDescriptorSet.FromString((into / "set").read_bytes()).file[0].dependency)
