"""Lists the kinds of model that the server can run, and chooses one from a model's files.

To add a kind, write a file with a subclass of `Model`, and add a row to `_TABLE` below:

    Runtime("toy", "Toy", "cortex.lib.client.toy:ToyModel", (".toy",), library="toylib")

tests/support/toy_runtime.py is a whole example. A subclass of `Runtime` is needed only by a kind
that a suffix cannot identify, such as a folder or a pair of files. The table names code by strings,
so importing it loads no model library, nor NumPy.
"""

import os
import posixpath
import re
import sys
from collections.abc import Callable, Collection, Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import asdict

from cortex.lib.client.files import MLMODEL, SAVED_MODEL, ModelFiles, is_openvino_ir, visible
from cortex.lib.client.formats import LFS_POINTER, is_cut_short, read_format
from cortex.lib.client.huggingface.repository import CONFIG, Repository, is_repository
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.errors import PICKLE_WARNING, ModelError
from cortex.lib.log import logger
from cortex.lib.processes import limit_malloc_arenas
from cortex.lib.wording import listing, quote

if TYPE_CHECKING:  # it imports NumPy
    from cortex.lib.client.model import Model

MAPPING_FILE = "mapping_config.json"  # renames the tensors of an OpenVINO model
_KERAS_SUFFIXES = (".keras", ".h5")
# No runtime loads such a file by itself.
FOREIGN_SUFFIXES = (*_KERAS_SUFFIXES, ".pt", ".pth", ".safetensors", "pytorch_model.bin")
_VARIABLES_SHARD = re.compile(r"variables/variables\.data-[0-9]{5}-of-([0-9]{5})")
_VARIABLES_INDEX = "variables/variables.index"
_INT8_NEEDS = "precision: int8 is for BERT, RoBERTa, XLM-RoBERTa and DistilBERT in safetensors"


class Runtime(Struct, frozen=True):
    """Describes one kind of model: how to recognise its files, and what loads them."""

    name: str  # the value of predictor.type
    title: str  # in messages, and in the name of its predictor class
    loader: str  # "module:callable", which takes (path, ModelFiles, RuntimeSettings)
    suffixes: tuple[str, ...]  # how the model's file name may end, in lower case
    library: str | None = None  # the module that must be installed
    extra: str | None = None  # the extra of cortex-serve that installs it
    client: str = "cortex.lib.client.clients:ModelClient"  # what a predictor is given
    shared_packages: tuple[str, ...] = ()  # which a project's own requirements must not break
    telemetry_opt_out: str | None = None  # an environment variable, to be set to 1
    has_distinctive_files: bool = True  # false if data that is no model has the same suffixes
    is_pickle: bool = False  # loading it runs code, so it needs --allow-pickle
    is_found_by_content: bool = False  # no name shows its model: see `detect_by_content`
    code_needs_type: bool = False  # without predictor.type, a class of its name is a helper
    # For error messages:
    description: str = "its model"
    expected: str | None = None  # the files to look for, if the suffixes do not say it well
    advice: str = "convert the model"  # for a folder that lacks those files

    @property
    def predictor_class(self) -> str:
        return f"{self.title}Predictor"

    @property
    def client_argument(self) -> str:
        return f"{self.name}_client"

    @property
    def how_to_choose(self) -> str:
        """Return what to put in the configuration to get this runtime's class and client."""
        return f"give {self.description} in predictor.models.path, and type: {self.name}"

    def has_suffix(self, name: str) -> bool:
        """Return whether a file's name ends as this runtime's models do."""
        return name.lower().endswith(self.suffixes)

    def is_model_file(self, path: Path) -> bool:
        """Return whether a file on this machine is a model for this runtime."""
        return self.has_suffix(path.name)

    def candidates(self, names: Collection[str]) -> list[str]:
        """Return the files of a version that could be the model."""
        return sorted(filter(self.has_suffix, visible(names)))

    def model_files(self, files: ModelFiles) -> list[str]:
        """Return the candidates of a version on disk whose content does not rule them out."""
        return [x for x in self.candidates(files.names) if self.is_model_file(files.folder / x)]

    def detect(self, names: Collection[str]) -> bool:
        """Return whether the names of a version's files show a model that this runtime runs."""
        return bool(self.candidates(names))

    def extras(self, names: Collection[str]) -> set[str]:
        """Return the extras of cortex-serve that a version with these files needs."""
        return {self.extra} if self.extra else set()

    def locate(self, files: ModelFiles) -> str:
        """Return the name of the file that is the model. Raises ModelError.

        Unless `is_found_by_content`, it needs no file but MLmodel, so that most versions can be
        checked before a download.
        """
        return self._select(files, self.candidates(files.names))

    def require(self, settings: RuntimeSettings, source: str) -> "Runtime":
        """Return the runtime to use for the model at `source`, or raise ModelError if none can be.

        That is this runtime, unless it is not installed and another may take its place.
        """
        if self.is_pickle and not settings.allow_pickle:
            raise ModelError(f"{source} {PICKLE_WARNING}")
        if self.library and not find_spec(self.library):
            raise ModelError(f"{self.description} needs {self._how_to_install}")
        return self

    def check(self, files: ModelFiles, settings: RuntimeSettings) -> str:
        """Return what `locate` does, or raise ModelError if the settings rule the version out."""
        if settings.is_int8:
            raise ModelError(f"{files.source}: {_INT8_NEEDS}")
        return self.locate(files)

    def load(self, files: ModelFiles, settings: RuntimeSettings) -> "Model":
        """Load a version whose files are on disk. Raises ModelError."""
        name = self.check(files, settings)
        if is_cut_short(files.folder / name):  # XGBoost and LightGBM may crash on such a file.
            raise ModelError(f"{files.source}: {name} is cut short; save or copy it again")
        load: Callable[[Path, ModelFiles, RuntimeSettings], Model] = resolve_name(self.loader)
        try:
            return load(files.folder / name, files, settings)
        except ModelError:
            if problem := self._wrong_format(files, name):
                raise ModelError(f"{files.source}: {problem}") from None
            raise

    def import_library(self) -> Any:
        """Import and return the runtime's library, with its telemetry turned off first."""
        if self.telemetry_opt_out:
            os.environ.setdefault(self.telemetry_opt_out, "1")
        return import_module(str(self.library))

    @property
    def _how_to_install(self) -> str:
        if self.extra is None:
            return f"{self.library}: install it"
        return f"the [{self.extra}] extra: install cortex-serve[{self.extra}]"

    def _wrong_format(self, files: ModelFiles, name: str) -> str | None:
        """Return what a model that has failed to load seems to be, if it is something else."""
        found = read_format(files.folder / name)
        if found and not (found.is_loaded_as(name) or found.suffix in self.suffixes):
            return found.explain(name)
        return _lfs_pointer(files)  # Its weights may be in any other file.

    def _select(self, files: ModelFiles, candidates: list[str]) -> str:
        """Return the file that `predictor.models.file` names, or else the only candidate."""
        if files.file in files.names:
            return files.file
        matches = [x for x in candidates if files.file is None or x.endswith(f"/{files.file}")]
        if len(matches) > 1:
            raise files.several_models(matches)
        if matches:
            return matches[0]
        if files.file is None:
            raise self._no_model_error(files)
        raise ModelError(
            f"{files.source} has no file {quote(files.file)} (predictor.models.file); "
            f"its {self.title} files: {listing(candidates)}"
        )

    def _no_model_error(self, files: ModelFiles) -> ModelError:
        """Return the error for a version with no model, with advice that fits the files it has."""
        advice, other = self.advice, detect_runtime([files.names])
        if other is None or other.is_pickle:
            other = next(iter(found_by_content(files).values()), other)
        if any(name.lower().endswith(_KERAS_SUFFIXES) for name in files.names):
            advice = 'write a SavedModel with Keras\'s model.export("folder")'
        elif other and other.extra and other.name != self.name and not other.is_pickle:
            advice = f"serve it with the [{other.extra}] extra and type: {other.name}"
        elif any(name.endswith(f"/{SAVED_MODEL}") for name in files.names):
            advice = "name the folder of one SavedModel, give several with predictor.models.dir"
        elif explained := files.explain_largest():
            return files.lacks(self._expected, explained)
        return files.lacks(self._expected, f"{advice}, or load it in a PythonPredictor")

    @property
    def _expected(self) -> str:
        return self.expected or f"{' or '.join(self.suffixes)} file"


def _lfs_pointer(files: ModelFiles) -> str | None:
    """Return what to do about a file that Git LFS has not fetched, if there is one."""
    pointers = (x for x in files.names if read_format(files.folder / x) is LFS_POINTER)
    return next(map(LFS_POINTER.explain, pointers), None)


class _HuggingFaceRuntime(Runtime, frozen=True):
    """A folder with a config.json and weights, as the repositories on the Hub have them."""

    def is_model_file(self, path: Path) -> bool:
        if path.name != CONFIG:
            return False
        beside = (*path.parent.glob("*"), *path.parent.glob("onnx/*"))
        return is_repository([x.relative_to(path.parent).as_posix() for x in beside])

    def detect(self, names: Collection[str]) -> bool:
        return is_repository(names)

    def locate(self, files: ModelFiles) -> str:
        repository = Repository(files)
        if files.file:
            raise repository.error("a Hugging Face model is a folder; remove predictor.models.file")
        if CONFIG not in files.names or not repository.has_weights:
            raise self._no_model_error(files)
        return CONFIG

    def check(self, files: ModelFiles, settings: RuntimeSettings) -> str:
        name, repository = self.locate(files), Repository(files)
        if settings.is_int8 and repository.backend != "graph":
            raise repository.error(_INT8_NEEDS)
        if (risk := repository.why_untrusted()) and not settings.allow_pickle:
            raise ModelError(f"{files.source} {risk}; if you trust it, start with --allow-pickle")
        if not all(map(find_spec, repository.libraries)):
            extra = repository.extra
            raise repository.error(f"it needs the [{extra}] extra: install cortex-serve[{extra}]")
        return name

    def _wrong_format(self, files: ModelFiles, name: str) -> str | None:
        return _lfs_pointer(files)


class _OnnxRuntime(Runtime, frozen=True):
    """An ONNX graph, which may be the `onnx` flavour of an MLflow model."""

    def locate(self, files: ModelFiles) -> str:
        is_required = not (self.detect(files.names) or SAVED_MODEL in files.names)
        flavour = None if files.file else files.mlflow_flavour("onnx", is_required=is_required)
        if flavour is None:
            return super().locate(files)
        return files.mlflow_path(flavour.get("data", "model.onnx"))


class _TensorFlowRuntime(Runtime, frozen=True):
    """A SavedModel, which may be the `tensorflow` or `keras` flavour of an MLflow model."""

    @property
    def how_to_choose(self) -> str:
        return f"{super().how_to_choose}; or give predictor.tf_serving.address"

    def has_suffix(self, name: str) -> bool:
        return posixpath.basename(name) == SAVED_MODEL

    def candidates(self, names: Collection[str]) -> list[str]:
        return [x for x in super().candidates(names) if x == SAVED_MODEL or MLMODEL in names]

    def locate(self, files: ModelFiles) -> str:
        name, flavour = SAVED_MODEL, saved_model_flavour(files)
        is_keras_file = any(each.lower().endswith(_KERAS_SUFFIXES) for each in files.names)
        if flavour is not None and not is_keras_file:
            inner = flavour.get("saved_model_dir")
            parts = [inner] if inner else [flavour.get("data", "data"), "model"]
            name = files.mlflow_path(*parts, SAVED_MODEL)
        elif flavour is not None or SAVED_MODEL not in files.names:
            raise self._no_model_error(files)
        # Each shard's name says how many shards there are. They come with an index, or not at all.
        inside = [each.removeprefix(name.removesuffix(SAVED_MODEL)) for each in files.names]
        shards = [int(match[1]) for match in map(_VARIABLES_SHARD.fullmatch, inside) if match]
        if (_VARIABLES_INDEX in inside) != bool(shards) or len(shards) < min(shards, default=0):
            raise ModelError(f"{files.place} has only a part of its variables; upload the rest")
        return name

    def require(self, settings: RuntimeSettings, source: str) -> Runtime:
        if find_spec("tensorflow"):
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
            limit_malloc_arenas()  # or each old version's weights would stay in another arena
            return self
        install = f"{sys.executable} -m pip install 'cortex-serve[tensorflow]'"
        if address := settings.foreign_tf_serving:
            raise ModelError(
                f"this command leaves TF Serving at {address} alone, as loading a model "
                f"there would unload its others. To run the model here: {install}. If nothing else "
                "uses that TF Serving, `cortex check`, `replay` and `job` take --own-tf-serving"
            )
        raise ModelError(
            f"a SavedModel needs TensorFlow or TF Serving. To run it here: {install}. To use a TF "
            "Serving, give --tf-serve-port or predictor.tf_serving.address; this model then "
            "replaces its own"
        )


def saved_model_flavour(files: ModelFiles) -> dict[str, Any] | None:
    """Return what MLflow has recorded about a SavedModel, or None if MLflow did not save it."""
    return files.mlflow_flavour("tensorflow", "keras", is_required=SAVED_MODEL not in files.names)


class _OpenVinoRuntime(Runtime, frozen=True):
    """An OpenVINO IR, which is an .xml file with a .bin file of the same name, or an ONNX graph."""

    def is_model_file(self, path: Path) -> bool:
        return is_openvino_ir(path)

    def candidates(self, names: Collection[str]) -> list[str]:
        stems = {name[:-4] for name in names if name.lower().endswith(".bin")}
        pairs = [name for name in super().candidates(names) if name[:-4] in stems]
        return pairs or RUNTIMES["onnx"].candidates(names)  # an IR wins over its source graph

    def locate(self, files: ModelFiles) -> str:
        # An .xml file with no weights is chosen too, so that the error can say what it lacks.
        return self._select(files, self.candidates(files.names) or super().candidates(files.names))

    def require(self, settings: RuntimeSettings, source: str) -> Runtime:
        if settings.may_replace_openvino and not find_spec("openvino"):
            logger.warning("OpenVINO is not installed, so ONNX Runtime runs the .onnx models")
            return _OpenVinoFallback(**asdict(RUNTIMES["onnx"]))
        return super().require(settings, source)


class _OpenVinoFallback(_OnnxRuntime, frozen=True):
    """ONNX Runtime in the place of OpenVINO. It refuses a model that needs the real one."""

    def locate(self, files: ModelFiles) -> str:
        openvino, settings = RUNTIMES["openvino"], files.openvino
        needs = {
            "an IR": any(map(openvino.has_suffix, openvino.candidates(files.names))),
            MAPPING_FILE: MAPPING_FILE in map(str.lower, files.names),
            "batch_size": settings.batch_size,
            "shape": settings.shape,
            "layout": settings.layout,
            "target_device": settings.target_device != "CPU",
        }
        if need := next((name for name, is_needed in needs.items() if is_needed), None):
            raise ModelError(f"{files.source}: {need} needs {openvino._how_to_install}")
        return super().locate(files)


class _BoosterRuntime(Runtime, frozen=True):
    """Boosted trees in their library's own format. Other files have the same suffixes."""

    def is_model_file(self, path: Path) -> bool:
        found = read_format(path) if self.has_suffix(path.name) else None
        return found is not None and found.suffix in self.suffixes

    def detect(self, names: Collection[str]) -> bool:
        return False

    def locate(self, files: ModelFiles) -> str:
        return self._select(files, self.model_files(files))


class _PythonRuntime(Runtime, frozen=True):
    """A pickled estimator or an MLflow pyfunc model. A PythonPredictor loads its models itself."""

    @property
    def how_to_choose(self) -> str:
        return "set predictor.type to python"

    def detect(self, names: Collection[str]) -> bool:
        return MLMODEL in names or super().detect(names)

    def extras(self, names: Collection[str]) -> set[str]:
        return super().extras(names) | ({"mlflow"} if MLMODEL in names else set())

    def locate(self, files: ModelFiles) -> str:
        return MLMODEL if MLMODEL in files.names and not files.file else super().locate(files)


# Where a version has the files of several runtimes, the earlier row wins.
_TABLE = (
    _HuggingFaceRuntime(
        "huggingface",
        "HuggingFace",
        "cortex.lib.client.huggingface.loading:load_model",
        (),
        extra="huggingface",
        client="cortex.lib.client.clients:HuggingFaceClient",
        shared_packages=("onnxruntime",),
        telemetry_opt_out="HF_HUB_DISABLE_TELEMETRY",
        has_distinctive_files=False,
        code_needs_type=True,
        description="a Hugging Face model",
        expected=f"{CONFIG} with a model.safetensors or model.onnx",
        advice="name the folder that save_pretrained wrote",
    ),
    _OnnxRuntime(
        "onnx",
        "ONNX",
        "cortex.lib.client.onnx:OnnxModel",
        (".onnx",),
        library="onnxruntime",
        client="cortex.lib.client.onnx:OnnxClient",
        shared_packages=("onnxruntime",),
        telemetry_opt_out="ORT_DISABLE_TELEMETRY",
        description="an ONNX model",
        advice="export the model to ONNX",
    ),
    _TensorFlowRuntime(
        "tensorflow",
        "TensorFlow",
        "cortex.lib.client.tensorflow:SavedModel",
        (".pb",),
        library="tensorflow",
        extra="tensorflow",
        client="cortex.lib.client.tensorflow:TensorFlowClient",
        shared_packages=("grpcio", "protobuf"),
        description="a SavedModel",
        expected=SAVED_MODEL,
        advice="export the model as a SavedModel",
    ),
    _OpenVinoRuntime(
        "openvino",
        "OpenVINO",
        "cortex.lib.client.openvino:OpenVinoModel",
        (".xml",),
        library="openvino",
        extra="openvino",
        client="cortex.lib.client.openvino:OpenVinoClient",
        telemetry_opt_out="OPENVINO_TELEMETRY_OPTOUT",
        has_distinctive_files=False,
        description="an OpenVINO model",
        expected=".xml and .bin pair or .onnx file",
        advice="convert the model with ovc",
    ),
    _BoosterRuntime(
        "xgboost",
        "XGBoost",
        "cortex.lib.client.xgboost:load_booster",
        (".ubj", ".json"),
        library="xgboost",
        extra="xgboost",
        is_found_by_content=True,
        code_needs_type=True,
        description="an XGBoost model",
        expected="XGBoost model in a .ubj or .json file",
        advice='save the model with save_model("model.ubj")',
    ),
    _BoosterRuntime(
        "lightgbm",
        "LightGBM",
        "cortex.lib.client.lightgbm:load_booster",
        (".txt",),
        library="lightgbm",
        extra="lightgbm",
        is_found_by_content=True,
        code_needs_type=True,
        description="a LightGBM model",
        expected="LightGBM model in a .txt file",
        advice='save the booster with save_model("model.txt")',
    ),
    _PythonRuntime(
        "python",
        "Python",
        "cortex.lib.client.pickles:load_pickle",
        tuple(
            suffix + compression
            for suffix in (".joblib", ".pkl", ".pickle")
            for compression in ("", ".gz", ".bz2", ".xz", ".z")
        ),
        extra="sklearn",
        client="cortex.lib.client.clients:PythonClient",
        has_distinctive_files=False,
        is_pickle=True,
        description="a pickled estimator",
        expected=f".joblib or .pkl file, or {MLMODEL}",
        advice="save it with joblib.dump",
    ),
)
RUNTIMES: dict[str, Runtime] = {runtime.name: runtime for runtime in _TABLE}
DEFAULT_RUNTIME = RUNTIMES["onnx"]  # it needs no extra


def detect_runtime(
    versions: Iterable[Collection[str]],
    file: str | None = None,
    is_allowed: Callable[[Runtime], bool] = lambda runtime: True,
) -> Runtime | None:
    """Return the runtime for model versions, each given as its files' names, or None if none fits.

    `file` is predictor.models.file, which decides if it is given. `is_allowed` is asked only about
    runtimes whose files have been found.
    """
    runtimes = RUNTIMES.values()
    if file:
        return next((x for x in runtimes if x.has_suffix(file) and is_allowed(x)), DEFAULT_RUNTIME)
    found: set[Runtime] = set()
    recognised = []
    for names in versions:
        matches = [x for x in runtimes if x.detect(names)]
        # An .xml file with no .bin file counts too, so that the error can say what is missing.
        if not matches and names:
            ambiguous = (x for x in runtimes if not x.has_distinctive_files)
            matches = [x for x in ambiguous if all(map(x.has_suffix, names))]
        if runtime := next(filter(is_allowed, matches), None):
            found.add(runtime)
            recognised.append(names)
    # Prefer a runtime that can run them all. A pickle beside another model is only its data.
    ordered = [x for x in runtimes if x in found]
    run_all = [x for x in ordered if not x.is_pickle and all(map(x.detect, recognised))]
    return next(iter(run_all or ordered), None)


def needs_content(names: Collection[str]) -> bool:
    """Return whether a version's names show no model, though one of its files may be one.

    Beside any other model, even a pickle, a booster is taken for a part of that model.
    """
    return (
        any(x.is_found_by_content and x.candidates(names) for x in RUNTIMES.values())
        and not any(name.lower().endswith(FOREIGN_SUFFIXES) for name in names)
        and detect_runtime([names]) is None
    )


def detect_by_content(files: ModelFiles) -> Runtime:
    """Return the runtime for a version on disk that `needs_content`. Raises ModelError."""
    found = found_by_content(files)
    if len(found) > 1:
        raise files.several_models(found)
    if not found:
        advice = files.explain_largest() or "upload the model, or load it in a PythonPredictor"
        raise files.lacks("model", advice)
    return found.popitem()[1]


def found_by_content(files: ModelFiles) -> dict[str, Runtime]:
    """Return the runtime of each file on disk that only its content shows to be a model."""
    runtimes = (each for each in RUNTIMES.values() if each.is_found_by_content)
    return {name: runtime for runtime in runtimes for name in runtime.model_files(files)}
