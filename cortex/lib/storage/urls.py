"""Checks, joins and splits locations in storage, which are absolute local paths or URLs.

Only in a web URL are `?`, `#` and `%` special. The keys of a bucket are taken as written.
"""

import difflib
import ipaddress
import os
import posixpath
import re
from urllib import parse

from cortex.lib.errors import StorageError
from cortex.lib.wording import quote

MAX_NAME_PARTS = 64

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
# This also matches what was meant as a URL, such as runs:/id or s3:bucket, but not file.py:Class.
_URL_LIKE = re.compile(r"(?i)([a-z][a-z0-9+.-]+(?=:/)|s3|gs|az|hf|https?):/*")
_WEB_PARTS = re.compile(r"([^/]*//[^/?#]*)([^?#]*)(.*)", re.DOTALL)
_HOST_AND_PORT = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:[0-9]*)?")
_FORMS = {
    "s3": "s3://bucket/key",
    "gs": "gs://bucket/key",
    "az": "az://container/blob",
    "hf": "hf://owner/repository/path",
    "https": "https://host/file",
    "http": "https://host/file",
}
_ADVICE_BY_SCHEME = {
    "file": "write the path alone",
    **dict.fromkeys(("s3a", "s3n", "minio", "r2"), f"write {_FORMS['s3']}"),
    **dict.fromkeys(("gcs", "gcp"), f"write {_FORMS['gs']}"),
    **dict.fromkeys(("abfs", "abfss", "wasb", "wasbs", "azure"), f"write {_FORMS['az']}"),
    **dict.fromkeys(("huggingface", "hub"), f"write {_FORMS['hf']}"),
    **dict.fromkeys(
        ("runs", "models", "mlflow-artifacts"),
        "give the place where MLflow keeps the files, or run mlflow artifacts download",
    ),
}


def scheme(url: str) -> str:
    """Return a URL's scheme in lower case, or "" for a local path."""
    return match[1].lower() if (match := _URL.match(url)) else ""


def is_remote(url: str) -> bool:
    """Return whether this is a URL with a supported scheme, as opposed to a local path."""
    return scheme(url) in _FORMS


def is_s3(url: str) -> bool:
    """Return whether this is an s3:// URL."""
    return scheme(url) == "s3"


def is_web(url: str) -> bool:
    """Return whether this is an https:// or http:// URL."""
    return scheme(url) in ("https", "http")


def shown(url: str) -> str:
    """Return a URL for a message, with *** for its user, password and query."""
    if not (match := _URL_LIKE.match(url)):
        return url
    kind, rest = match[1].lower(), url[match.end() :]
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    if ":" in authority and "@" in rest and not _HOST_AND_PORT.fullmatch(_host(authority)):
        # The password has an unescaped /, ? or #. After a ?, the @ may be in the query instead.
        authority, _, after = rest.rpartition("@")
        rest = "***" if "?" in authority else f"***@{after}"
    elif "@" in authority:
        rest = "***" + rest[authority.rindex("@") :]
    if kind not in ("s3", "gs"):
        rest = re.sub(r"(?s)([?#]).+", r"\1***", rest)
    return match[0] + rest


def problem(url: str) -> str | None:
    """Return why a URL cannot be read, or None if it is well formed or is a local path."""
    if not (match := _URL_LIKE.match(url)):
        return None
    kind, quoted = match[1].lower(), quote(shown(url))
    if kind not in _FORMS:
        return (
            f"{match[0][: len(kind) + 3]} is not supported; {_scheme_advice(kind, quoted)}. "
            "Models come from a local path, s3://, gs://, az://, hf:// or https://"
        )
    if kind in ("https", "http"):
        return _web_problem(url, quoted)
    bucket, key = split(url) if is_remote(url) else ("", "")
    if not bucket or (kind == "hf" and not key.partition("/")[0]):
        missing = {"az": "container", "hf": "repository"}.get(kind, "bucket")
        return f"{quoted} names no {missing}; write {_FORMS[kind]}"
    if "@" in bucket or ":" in bucket:
        return f"{quoted}: write {_FORMS[kind]}, and give accounts and keys in the environment"
    if kind == "az" and re.search(r"[?&]sig=", url):
        return f"{quoted}: give the SAS token in AZURE_STORAGE_SAS_TOKEN, or use the https:// URL"
    return None


def _scheme_advice(kind: str, quoted: str) -> str:
    if kind in _ADVICE_BY_SCHEME:
        return _ADVICE_BY_SCHEME[kind]
    if close := difflib.get_close_matches(kind[:20], _FORMS, n=1, cutoff=0.75):
        return f"write {_FORMS[close[0]]}"
    return f"copy {quoted} to a place that is"


def _web_problem(url: str, quoted: str) -> str | None:
    try:
        parts = parse.urlsplit(url)
        _ = parts.port  # raises ValueError for a bad port
        # Parsers disagree on the host of a URL with a backslash or a control character.
        is_plain = url.isprintable() and "\\" not in parts.netloc
        is_valid = is_plain and _HOST_AND_PORT.fullmatch(_host(parts.netloc)) is not None
    except ValueError:
        is_valid = False
    if not is_valid:
        return f"{quoted} is not a URL; write https://host/file, and percent-escape any password"
    if parts.scheme == "http" and not _is_loopback(parts.hostname or ""):
        return f"{quoted}: anyone on the way can change what http:// brings; use https://"
    return None


def _host(authority: str) -> str:
    return authority.rpartition("@")[2]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def split(url: str) -> tuple[str, str]:
    """Return a remote URL's bucket (or container, or owner) and its key, as written."""
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def bucket_root(url: str) -> str:
    """Return a remote URL up to its path, such as s3://bucket."""
    return _with_lower_scheme(_parts(url)[0])


def resolve(folder: str, path: str) -> str:
    """Return the absolute path or URL that `path` means when it is relative to `folder`."""
    if is_remote(path):
        return _with_lower_scheme(path)
    path = os.path.expanduser(path)
    if not is_remote(folder) or os.path.isabs(path):
        return os.path.normpath(os.path.join(folder, path))
    if is_web(folder):
        root, inside, query = _parts(join(folder, path))
        return _with_lower_scheme(root) + posixpath.normpath("/" + inside.lstrip("/")) + query
    return f"{scheme(folder)}://" + posixpath.normpath(f"{folder.partition('://')[2]}/{path}")


def join(folder: str, name: str) -> str:
    """Append a name to a folder. A web URL keeps its query, as a token may open the folder."""
    if is_web(folder):
        root, path, query = _parts(folder)
        return f"{root}{path.rstrip('/')}/{parse.quote(os.fsencode(name))}{query}"
    return f"{folder.rstrip('/')}/{name}"


def parent(url: str) -> str:
    """Return the folder that holds a path or URL. A web URL keeps its query."""
    if is_remote(url):
        root, path, query = _parts(url)
        return _with_lower_scheme(root) + path.rstrip("/").rpartition("/")[0] + query
    return url.rstrip("/").rpartition("/")[0] or "/"


def basename(url: str) -> str:
    """Return the last name in a path or URL."""
    if is_web(url):
        root, path, _ = _parts(url)
        # Unescaped first, so that a %2F cannot put a slash in the name.
        url = parse.unquote(path).rstrip("/") or _host(root)
    return url.rstrip("/").rpartition("/")[2]


def _parts(url: str) -> tuple[str, str, str]:
    """Return a remote URL in three parts, cut before its path and before its query or fragment."""
    if is_web(url) and (match := _WEB_PARTS.fullmatch(url)):
        return match[1], match[2], match[3]
    root = url[: len(scheme(url)) + 3] + split(url)[0]
    return root, url[len(root) :], ""


def _with_lower_scheme(url: str) -> str:
    return scheme(url) + url[len(scheme(url)) :]


def safe_relative_path(name: str, source: str) -> str:
    """Return a name from a listing, archive or model as a path that stays inside its folder.

    Raises StorageError, which quotes `source`, if there is no such path.
    """
    source = shown(source)
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or "\0" in name or not parts:
        raise StorageError(
            f"{source}: {quote(name)} points outside its folder; rename or remove it"
        )
    if len(parts) > MAX_NAME_PARTS:
        raise StorageError(f"{source}: {quote(name)} is more than {MAX_NAME_PARTS} folders deep")
    return "/".join(parts)
