"""Reads which models an API has, and which TF Serving runs them."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from cortex.compat.cortex.releases import DEFAULT_MODEL
from cortex.compat.tf_serving import ModelList
from cortex.config import schema
from cortex.config.model_spec import read_choice
from cortex.config.openvino import read_settings
from cortex.config.selection import Selection
from cortex.config.spec import (
    ApiSpec,
    Choice,
    ModelSpec,
    ModelsSpec,
    OpenVinoSpec,
    TfServingSpec,
    TlsSpec,
)
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls
from cortex.lib.wording import quote

TF_PORT_VARIABLE = "CORTEX_TF_BASE_SERVING_PORT"
MIN_POLL_SECONDS = 0.01
_HUB_POLL_SECONDS = 300.0  # the Hub allows an address 500 calls in that time, with no token
_ADDRESS = re.compile(
    r"(?:\[[0-9a-fA-F:.]+\]|[A-Za-z_][\w.-]*|[0-9][\w-]*\.[\w.-]+)(?::([0-9]{1,5}))?"
)
_NOT_TENSORFLOW = ("python", "onnx", "openvino")
_ADDRESS_FORM = "expected the host and gRPC port, such as localhost:8500"


class ModelKeys:
    def __init__(
        self, selection: Selection, api: str, folder: str, environ: Mapping[str, str]
    ) -> None:
        assert selection.entry.predictor is not None
        self._given = selection.entry.predictor
        self._error = selection.error
        self._key = selection.spelt.get("predictor.models", "predictor.models")
        self._dialect = selection.dialect
        self._api = api
        self._folder = folder
        self._environ = environ
        self._may_be_empty = isinstance(selection.document, ModelList)
        self.are_for_openvino = False  # known after `models`

    def models(self) -> ModelsSpec | None:
        given = self._given
        models = given.models or schema.Models()
        if isinstance(models, list):
            models = schema.Models(paths=models)
        named = models.paths
        lone = given.model or models.path
        lone_key = "predictor.model" if given.model else f"{self._key}.path"
        signature_key = models.signature_key or given.signature_key
        if len(named) == 1 and named[0].name == DEFAULT_MODEL:  # as stored specs say it
            lone = lone or named[0].path or named[0].model_path
            signature_key, named = named[0].signature_key or signature_key, []

        ways = sum(map(bool, (lone, named, models.dir, given.model and models.path)))
        if ways > 1:
            raise self._error(self._key, 'give one of "model", "path", "paths" and "dir"')
        self._check_cache(models)
        if models.sha256 and not lone:
            raise self._error(f"{self._key}.sha256", 'give it beside the "path" of one file')
        choice = self._choice(models.versions, models.labels)
        if lone:
            specs = [self._lone(self._url(lone_key, lone), models, signature_key, choice)]
        elif named or models.dir or self._may_be_empty:
            specs = self._named(named, models, signature_key)
        elif given.type not in _NOT_TENSORFLOW and self._has_tf_serving():
            specs = [self._lone(None, models, signature_key, choice)]
        elif given.models:
            raise self._error(self._key, 'one of "path", "paths" and "dir" is required')
        else:
            return None
        folder = models.dir and self._url(f"{self._key}.dir", models.dir)
        places = [x for x in (folder, *(each.path for each in specs)) if x]
        return ModelsSpec(
            named=tuple(specs),
            lone=not (named or models.dir or self._may_be_empty),
            folder=folder,
            file=models.file,
            signature_key=signature_key,
            choice=choice,
            poll_interval=self._poll_interval(models.poll_interval, places),
            cache_size=models.cache_size,
            disk_cache_size=models.disk_cache_size,
            allow_signature_change=models.allow_signature_change,
            openvino=self._openvino(models),
        )

    def _lone(
        self, path: str | None, models: schema.Models, signature_key: str | None, choice: Choice
    ) -> ModelSpec:
        name = self._dialect.lone_model.format(name=self._api)
        served_as = self._given.tf_serving and self._given.tf_serving.model_name
        served_as = served_as or self._dialect.lone_tf_model.format(name=self._api)
        own = models.sha256, self._openvino(models)
        return ModelSpec(name, path, models.file, signature_key, served_as, choice, *own)

    def _named(
        self, named: list[schema.NamedModel], models: schema.Models, signature_key: str | None
    ) -> list[ModelSpec]:
        if self._given.tf_serving and self._given.tf_serving.model_name:
            raise self._error(
                "predictor.tf_serving.model_name", "several models go by their own names; remove it"
            )
        specs: dict[str, ModelSpec] = {}
        for model in named:
            name, path = model.name, model.path or model.model_path
            if name in specs or name == DEFAULT_MODEL:
                problem = "is given twice" if name in specs else "is reserved"
                raise self._error(self._key, f"the name {quote(name)} {problem}")
            if path is None and not self._has_tf_serving():
                raise self._error(self._key, f'{quote(name)} needs a "path"')
            url = path and self._url(self._key, path)
            versions = models.versions if model.versions is None else model.versions
            choice = self._choice(versions, models.labels | model.labels)
            key = model.signature_key or signature_key
            own = model.sha256, self._openvino(models, model)
            specs[name] = ModelSpec(name, url, models.file, key, name, choice, *own)
        return list(specs.values())

    def _openvino(self, *sections: schema.OpenVino) -> OpenVinoSpec:
        """A key of a later section beats that of an earlier one."""
        keys = schema.OpenVino.__struct_fields__
        given = {k: x for each in sections for k in keys if (x := getattr(each, k)) is not None}
        if given and (self._given.type not in (None, "openvino") or self._given.tf_serving):
            raise self._error(f"{self._key}.{next(iter(given))}", 'it needs "type: openvino"')
        self.are_for_openvino |= bool(given)
        try:
            return read_settings(given)
        except ValueError as error:
            raise self._error(f"{self._key}.{error.args[0]}", error.args[1]) from None

    def _choice(self, versions: object, labels: Mapping[str, str]) -> Choice:
        default = "all" if self._dialect.all_versions else "latest"
        try:
            return read_choice(default if versions is None else versions, labels)
        except ValueError as error:
            raise self._error(f"{self._key}.{error.args[0]}", error.args[1]) from None

    def _poll_interval(self, given: float | None, places: list[str]) -> float | None:
        if given is None:
            usual = self._dialect.poll_interval
            return _HUB_POLL_SECONDS if usual and "hf" in map(urls.scheme, places) else usual
        if 0 < given < MIN_POLL_SECONDS:
            raise self._error(f"{self._key}.poll_interval", "expected 10ms or more, or 0 for never")
        return float(given) or None

    def _check_cache(self, models: schema.Models) -> None:
        memory, disk = models.cache_size, models.disk_cache_size
        if (memory is None) != (disk is None) or (memory or 0) > (disk or 0):
            raise self._error(
                self._key, 'give "cache_size" with a "disk_cache_size" that is at least as large'
            )

    def _url(self, key: str, path: str) -> str:
        if problem := urls.problem(path):
            raise self._error(key, problem)
        return urls.resolve(self._folder, path)

    def _has_tf_serving(self) -> bool:
        """Variables alone do not make a predictor with no model TensorFlow's."""
        given = self._given
        return bool((given.tf_serving or given.type == "tensorflow") and self.tf_serving())

    def tf_serving(self) -> TfServingSpec | None:
        given = self._given.tf_serving or schema.TfServing()
        if self._given.type in _NOT_TENSORFLOW:
            if self._given.tf_serving:
                raise self._error("predictor.tf_serving", 'it needs "type: tensorflow"')
            return None
        address = self._address_in_variables()
        if address is None and given.address:
            address = _address(given.address.strip().removeprefix("grpc://"))
            if address is None:
                problem = f"{_ADDRESS_FORM}, got {quote(given.address)}"
                raise self._error("predictor.tf_serving.address", problem)
        if address is None:
            if self._given.tf_serving:
                raise self._error(
                    "predictor.tf_serving", '"address" or --tf-serve-port is required'
                )
            return None
        if not given.timeout:
            raise self._error("predictor.tf_serving.timeout", "expected a duration above zero")
        at_start = given.timeout if given.startup_timeout is None else given.startup_timeout
        one_each = "CORTEX_MULTIPLE_TF_SERVERS" in self._environ
        return TfServingSpec(address, given.timeout, at_start, self._tls(given.tls), one_each)

    def _address_in_variables(self) -> str | None:
        get = self._environ.get
        host = get("CORTEX_TF_SERVING_HOST", "").strip()
        port = (get(TF_PORT_VARIABLE) or get("CORTEX_TF_SERVING_PORT") or "").strip()
        if not host and not port:
            return None
        if host.count(":") > 1 and not host.startswith("["):
            host = f"[{host}]"
        text = f"{host or 'localhost'}:{port or 9000}"
        if _address(text) is None:
            raise SpecError(
                f"CORTEX_TF_SERVING_HOST and {TF_PORT_VARIABLE}: {_ADDRESS_FORM}, got {quote(text)}"
            )
        return text

    def _tls(self, given: bool | schema.Tls) -> TlsSpec | None:
        if isinstance(given, bool):
            return TlsSpec() if given else None
        if (given.cert_file is None) != (given.key_file is None):
            raise self._error("predictor.tf_serving.tls", 'give "cert_file" with "key_file"')
        files = (given.ca_file, given.cert_file, given.key_file)
        return TlsSpec(*(file and self._url("predictor.tf_serving.tls", file) for file in files))


def for_worker(spec: ApiSpec, index: int) -> ApiSpec:
    """With that worker's own TF Serving, if each has one."""
    server = spec.predictor.tf_serving
    if server is None or not server.one_per_worker:
        return spec
    host, _, port = server.address.rpartition(":")
    server = replace(server, address=f"{host}:{int(port) + index}")
    return replace(spec, predictor=replace(spec.predictor, tf_serving=server))


def _address(text: str) -> str | None:
    """With TF Serving's customary port, if it has none."""
    match = _ADDRESS.fullmatch(text)
    if not match or not 0 < int(match[1] or 1) < 65536:
        return None
    return text if match[1] else f"{text}:8500"
