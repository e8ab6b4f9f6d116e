"""Lends the process to a project, and takes it back.

A predictor expects its project to be the working directory, its modules to be importable and its
`.env` to be exported. A test or a notebook expects none of that to outlast a call, and two
projects may each have a `utils.py`.
"""

import os
import sys
import threading
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

_lock = threading.RLock()  # guards _stays, and every Lodging
_stays: list["Lodging"] = []  # the last has the process. A predictor may call another project


class Lodging:
    """One project's. It keeps whatever is changed during its first stay, which loads it."""

    def __init__(self) -> None:
        self._folder: str | None = None
        self._path: list[str] = []
        self._variables: dict[str, str] = {}
        self._modules: dict[str, ModuleType] = {}
        self._before = _Process()
        self._is_settled = False

    @contextmanager
    def stay(self) -> Iterator[None]:
        with _lock:
            _change(self, _stays[-1] if _stays else None)
            _stays.append(self)
        try:
            yield
        finally:
            with _lock:
                last = _stays[-1]
                del _stays[len(_stays) - 1 - _stays[::-1].index(self)]
                _change(_stays[-1] if _stays else None, last)

    def move_in(self) -> None:
        self._before = _Process()
        sys.dont_write_bytecode = True  # it would hide a second edit within one second
        sys.path += self._path
        os.environ.update(self._variables)
        sys.modules.update(self._modules)
        if self._folder:
            with suppress(OSError):
                os.chdir(self._folder)

    def move_out(self) -> None:
        before, now = self._before, _Process()
        if not self._is_settled:
            self._is_settled = True
            self._folder = now.folder if now.folder != before.folder else None
            self._path = [entry for entry in now.path if entry not in before.path]
            self._variables = dict(now.variables.items() - before.variables.items())
        for name in now.modules.keys() - before.modules.keys():
            if self._is_own(name, now.modules[name]):
                self._modules[name] = now.modules[name]
        self._modules |= {x: now.modules[x] for x in self._replaced(before, now)}
        _restore(sys.modules, before.modules, self._modules)
        _restore(os.environ, before.variables, self._variables)
        sys.path[:] = [x for x in now.path if x in before.path or x not in self._path]
        sys.dont_write_bytecode = before.writes_no_bytecode
        if self._folder and before.folder:
            with suppress(OSError):
                os.chdir(before.folder)

    def _replaced(self, before: "_Process", now: "_Process") -> list[str]:
        """The predictor's file is run anew, even if the caller has imported it too."""
        names = (name for name, x in before.modules.items() if now.modules.get(name, x) is not x)
        return [name for name in names if self._is_own(name, now.modules[name])]

    def _is_own(self, name: str, module: ModuleType) -> bool:
        """Not a package of a virtual environment that lies in the project."""
        if name == "cortex_predictor":
            return True
        facts = getattr(module, "__dict__", {})
        place = facts.get("__file__") or next(iter(facts.get("__path__") or ()), None)
        top = name.partition(".")[0]
        roots = (Path(x) for x in (*self._path, self._folder) if x and not x.endswith("-packages"))
        return (
            top != "cortex"
            and isinstance(place, str)
            and any(
                Path(place).is_relative_to(root / top) or Path(place) == root / f"{top}.py"
                for root in roots
            )
        )


class _Process:
    def __init__(self) -> None:
        try:
            self.folder: str | None = os.getcwd()
        except OSError:
            self.folder = None
        self.path = list(sys.path)
        self.variables = dict(os.environ)
        self.modules = dict(sys.modules)
        self.writes_no_bytecode = sys.dont_write_bytecode


def _change(coming: Lodging | None, going: Lodging | None) -> None:
    if coming is not going:
        if going:
            going.move_out()
        if coming:
            coming.move_in()


def _restore(
    now: MutableMapping[str, Any], before: Mapping[str, Any], own: Mapping[str, Any]
) -> None:
    for name in own:
        if name in before:
            now[name] = before[name]
        else:
            now.pop(name, None)
