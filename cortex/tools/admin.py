"""Asks a running server about its models' versions, and changes them, for `cortex models`."""

from collections import Counter
from typing import Any, TypeVar
from urllib.parse import quote as escape_path

import msgspec
import requests
from msgspec import Struct

from cortex.lib.errors import StartError, TemporaryError, causes
from cortex.lib.storage import urls
from cortex.lib.wording import listing, quote, suggest
from cortex.serve.access import strip_secret

T = TypeVar("T")

_CONNECT_SECONDS, _READ_SECONDS = 10, 300


class VersionStatus(Struct):
    """Holds what a server says of one version."""

    version: str | None
    state: str
    error: str | None = None


class ModelStatus(Struct):
    """Holds one model's entry in `GET /models`."""

    name: str
    versions: list[VersionStatus]
    api: str | None = None  # if the server has several
    latest: str | None = None
    pinned: str | None = None
    unused: list[str] = []
    labels: dict[str, str] = {}
    rollout: dict[str, Any] | None = None
    error: str | None = None

    def rows(self) -> list[tuple[str, str, str]]:
        """Return each version with its state and the reason for that, the highest first."""
        unused = [VersionStatus(each, "unused") for each in self.unused]
        versions = sorted(
            [*self.versions, *unused], key=lambda x: (len(x.version or ""), x.version)
        )
        return [(x.version or "-", x.state, self._reason(x)) for x in reversed(versions)]

    def _reason(self, each: VersionStatus) -> str:
        names = ["latest"] if each.version == self.latest else []
        names += ["pinned"] if self.pinned and each.version == self.pinned else []
        names += [label for label, version in self.labels.items() if version == each.version]
        if each.state == "serving":
            return "; ".join(filter(None, [", ".join(names), each.error]))
        if self.rollout and each.state == self.rollout["mode"]:
            requests, needs = self.rollout["candidate"]["requests"], self.rollout["needs"]
            end = f"it needs {needs['requests']}" if needs["requests"] else "promote or reject it"
            return f"its rollout has had {requests} requests; {end}"
        is_older = self.latest and int(each.version or 0) < int(self.latest)
        reasons = {
            "held": f"version {self.pinned} is pinned",
            "unused": f"older than {self.latest}" if is_older else "not in models.versions",
            "waiting": "it is still being uploaded, or waits for its turn to be checked",
            "loading": "it is being fetched and checked",
        }
        return each.error or reasons.get(each.state, "")


class _Listing(Struct):
    models: list[ModelStatus]


class AdminClient:
    """Calls the routes of one server. Its methods raise StartError."""

    def __init__(self, url: str, key: str | None) -> None:
        url = url if "://" in url else f"http://{url}"
        self._url = url.rstrip("/").removesuffix("/predict").removesuffix("/console")
        self._key = key and strip_secret(key)

    def models(self) -> list[ModelStatus]:
        """Return all models. This needs the admin key only if the server has API keys."""
        return self._call("GET", "/admin/models" if self._key else "/models", _Listing).models

    def change(self, model: str | None, action: str, version: str | None = None) -> ModelStatus:
        """Ask for an action on a model, or on the only one, and return the model's new status."""
        if not self._key:
            raise StartError("this needs the server's admin key; put it in CORTEX_ADMIN_KEY")
        path = self._path_of(model) + "".join(f"/{_segment(x)}" for x in (action, version) if x)
        return self._call("POST", path, ModelStatus)

    def _path_of(self, name: str | None) -> str:
        paths = {
            title: ("" if title == x.name else f"/{x.api}") + f"/admin/models/{_segment(x.name)}"
            for title, x in by_title(self.models()).items()
        }
        if not paths:
            raise StartError("the server has no versions, as its spec has no predictor.models")
        if name is None and len(paths) > 1:
            raise StartError(f"the server has {listing(paths)}; choose one with --model")
        if name is not None and name not in paths:
            raise StartError(f"no model named {quote(name)}; {suggest(name, paths)}")
        return paths[name or next(iter(paths))]

    def _call(self, method: str, path: str, kind: type[T]) -> T:
        shown = urls.shown(self._url)
        try:
            reply = requests.request(
                method,
                self._url + path,
                headers={"X-API-Key": self._key.encode()} if self._key else {},
                timeout=(_CONNECT_SECONDS, _READ_SECONDS),
                allow_redirects=False,  # The key is for this server alone.
            )
        except requests.exceptions.SSLError as error:
            advice = "to trust its certificate, name that file in REQUESTS_CA_BUNDLE"
            raise StartError(f"{shown}: {list(causes(error))[-1]}; {advice}") from None
        except (requests.ConnectionError, requests.Timeout) as error:
            problem = f"{shown} did not answer: {list(causes(error))[-1]}"
            advice = "start the server, or give its --url, with https:// only if it has TLS"
            raise TemporaryError(f"{problem}; {advice}") from None
        except ValueError:  # The library's message could show the key.
            raise StartError(f"{quote(shown)} is not a URL, or the key has a line break") from None
        try:
            if reply.status_code == 200:
                return msgspec.json.decode(reply.content, type=kind)
            message = msgspec.json.decode(reply.content, type=dict[str, str])["error"]
        except (msgspec.DecodeError, KeyError):
            message = f"{shown} is not Cortex Serve: {path} gave status {reply.status_code}"
        if reply.status_code == 401 and not self._key:
            message = "the server asks for a key; put its admin key in CORTEX_ADMIN_KEY"
        raise (TemporaryError if reply.status_code in (503, 504) else StartError)(message)


def by_title(models: list[ModelStatus]) -> dict[str, ModelStatus]:
    """Return the models by name, or as API/NAME where two APIs have a model of one name."""
    counts = Counter(each.name for each in models)
    return {f"{x.api}/{x.name}" if counts[x.name] > 1 else x.name: x for x in models}


def _segment(text: str) -> str:
    return escape_path(text, safe="", errors="replace")
