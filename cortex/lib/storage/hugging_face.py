"""Repositories on the Hugging Face Hub, through HfFileSystem.

Each look asks which commit a branch or tag is at now. All else is asked once of that commit, which
cannot change. So a read never mixes contents, a poll of a branch costs one call against the Hub's
rate limit, and a poll of a commit costs none.
"""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from huggingface_hub import HfApi, HfFileSystem, constants, errors
from msgspec import Struct

from cortex.lib.errors import AccessDenied, NotInStorage
from cortex.lib.storage import urls
from cortex.lib.storage.hosted import Blob

TIMEOUT = 20

_PATH = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<inside>/.*)?",
    re.DOTALL,
)
_COMMIT_HASH = re.compile(r"[0-9a-fA-F]{40}")


class _Commit(Struct, frozen=True):
    root: str
    files: Any  # a file system of its own, whose cache goes when the commit does


class HuggingFace:
    name = "the Hugging Face Hub"
    access_advice = "set HF_TOKEN to a token that may read it, and accept any terms on its page"

    def __init__(self) -> None:
        constants.HF_HUB_DISABLE_TELEMETRY = True  # its variable is read only on import
        # The last seen, by repository and revision. Threads only replace whole values.
        self._commits: dict[str, _Commit] = {}

    def origin(self) -> str:
        return urls.shown(constants.ENDPOINT)

    def stat(self, path: str) -> Blob | None:
        commit, inside = self._find(path, afresh=True)
        info = commit.files.info(commit.root + inside)
        return _blob(path, info) if info["type"] == "file" else None

    def below(self, path: str) -> list[Blob]:
        commit, inside = self._find(path, afresh=True)
        top, found = path.removesuffix(inside), commit.files.find(commit.root + inside, detail=True)
        return [_blob(top + name.removeprefix(commit.root), info) for name, info in found.items()]

    def read(self, blob: Blob, start: int, stop: int) -> bytes | None:
        for afresh in (False, True):  # another process may have listed it, at a later commit
            commit, inside = self._find(blob.path, afresh=afresh)
            with suppress(FileNotFoundError):
                if commit.files.info(commit.root + inside).get("blob_id") == blob.tag:
                    with commit.files.open(commit.root + inside, cache_type="none") as file:
                        file.seek(start)
                        return bytes(file.read(stop - start))
        return None

    def _find(self, path: str, *, afresh: bool) -> tuple[_Commit, str]:
        """The commit that `path` is in, and the rest of the path."""
        if not (match := _PATH.fullmatch(path)):
            raise NotInStorage(f"hf://{path} names no repository; write hf://owner/repository/path")
        inside = match["inside"] or ""
        top = path.removesuffix(inside)
        commit = self._commits.get(top)
        if commit is None or (afresh and not _COMMIT_HASH.fullmatch(match["revision"] or "")):
            root = self._root(top, match["kind"] or "model", match["name"], match["revision"])
            if commit is None or commit.root != root:
                commit = self._commits[top] = _Commit(root, HfFileSystem(skip_instance_cache=True))
        return commit, inside

    def _root(self, top: str, kind: str, name: str, revision: str | None) -> str:
        try:
            info = HfApi().repo_info(
                name, revision=revision and unquote(revision), repo_type=kind, timeout=TIMEOUT
            )
        except errors.GatedRepoError:
            raise AccessDenied(f"hf://{top} is gated; {self.access_advice}") from None
        except errors.RevisionNotFoundError:
            raise NotInStorage(f"hf://{top}: there is no such branch, tag or commit") from None
        except errors.RepositoryNotFoundError:
            raise NotInStorage(
                f"hf://{top}: there is no such repository, or it is private; "
                "check its name, or set HF_TOKEN"
            ) from None
        return f"{name}@{info.sha}" if kind == "model" else f"{kind}s/{name}@{info.sha}"


def _blob(path: str, info: dict[str, Any]) -> Blob:
    return Blob(path, info["size"], info["blob_id"])
