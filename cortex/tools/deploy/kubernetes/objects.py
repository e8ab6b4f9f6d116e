"""What all Kubernetes objects share: names, labels, quantities, and their YAML."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import yaml

Object = dict[str, Any]

_LONGEST_NAME = 52  # so that with its suffix it is a DNS label
_PLAIN = re.compile(r"[A-Za-z/][\w./-]+(:[\w.-]+)?", re.ASCII)


def dns_name(name: str) -> str:
    """An API's name may have capitals, dots and underscores, and a Service's may not."""
    plain = "-".join(re.findall("[a-z0-9]+", name.lower()))
    plain = plain if plain[0].isalpha() else f"api-{plain}"
    return plain if len(plain) <= _LONGEST_NAME else f"{plain[: _LONGEST_NAME - 9]}-{mark(name)}"


def mark(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]


def selector(name: str, component: str | None = None) -> dict[str, str]:
    labels = {"app.kubernetes.io/name": name}
    return labels | {"app.kubernetes.io/component": component} if component else labels


def made(version: str, kind: str, name: str, labels: dict[str, str], spec: Object) -> Object:
    labels = labels | {"app.kubernetes.io/managed-by": "cortex-serve"}
    metadata = {"name": name, "namespace": None, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def quantity(size: int) -> str:
    units = {"Gi": 1024**3, "G": 1000**3, "Mi": 1024**2, "M": 1000**2, "": 1}
    return next(f"{size // each}{unit}" for unit, each in units.items() if size % each == 0)


def literal(text: str) -> str:
    """In a container's command and variables, `$(NAME)` would be filled in."""
    return text.replace("$", "$$")


def as_yaml(objects: Iterable[Object]) -> str:
    """Keys whose value is None are left out."""
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=10_000)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        """Go's parser takes more for a number or a boolean than Python's: `1e3`, `0o7`, `y`."""
        style = None if _PLAIN.fullmatch(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def mapping(self, keys: Object) -> yaml.Node:
        return self.represent_dict({key: x for key, x in keys.items() if x is not None})


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(dict, _Dumper.mapping)
