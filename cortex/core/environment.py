"""Applies a project's folder, modules and variables during a call, and undoes them afterwards.

A predictor expects its project to be the working directory, its modules to be importable and its
`.env` to be exported. A test or a notebook that calls it expects none of that to outlast the call,
and two projects may each have a `utils.py`.
"""

import os
import sys
import threading
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

_lock = threading.RLock()  # guards _active, and every ProjectEnvironment
# The last one is in force. There are several while one predictor calls another project.
_active: list["ProjectEnvironment"] = []


class ProjectEnvironment:
    """Holds one project's working directory, import path, variables and modules.

    It records whatever changes during its first activation, which is when the project is loaded.
    """

    def __init__(self) -> None:
        self._folder: str | None = None
        self._path: list[str] = []
        self._variables: dict[str, str] = {}
        self._modules: dict[str, ModuleType] = {}
        self._before = _ProcessState()
        self._is_recorded = False

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Put the project's environment in place until the block ends."""
        with _lock:
            _switch(self, _active[-1] if _active else None)
            _active.append(self)
        try:
            yield
        finally:
            with _lock:
                last = _active[-1]
                del _active[len(_active) - 1 - _active[::-1].index(self)]  # its last entry
                _switch(_active[-1] if _active else None, last)

    def _apply(self) -> None:
        self._before = _ProcessState()
        sys.dont_write_bytecode = True  # cached bytecode would hide a second edit in one second
        sys.path += self._path
        os.environ.update(self._variables)
        sys.modules.update(self._modules)
        if self._folder:
            with suppress(OSError):
                os.chdir(self._folder)

    def _revert(self) -> None:
        """Undo `_apply`, and remember the project's modules that have been imported since."""
        before, now = self._before, _ProcessState()
        if not self._is_recorded:
            self._is_recorded = True
            self._folder = now.folder if now.folder != before.folder else None
            self._path = [entry for entry in now.path if entry not in before.path]
            self._variables = dict(now.variables.items() - before.variables.items())
        for name, module in now.modules.items():
            if module is not before.modules.get(name) and self._is_own(name, module):
                self._modules[name] = module
        _restore(sys.modules, before.modules, self._modules)
        _restore(os.environ, before.variables, self._variables)
        sys.path[:] = [x for x in now.path if x in before.path or x not in self._path]
        sys.dont_write_bytecode = before.writes_no_bytecode
        if self._folder and before.folder:
            with suppress(OSError):
                os.chdir(before.folder)

    def _is_own(self, name: str, module: ModuleType) -> bool:
        """Tell whether a module is the project's, and not of a virtual environment inside it."""
        if name == "cortex_predictor":
            return True
        attributes = getattr(module, "__dict__", {})
        place = attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), None)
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


class _ProcessState:
    """A copy of the parts of the process's state that a project changes."""

    def __init__(self) -> None:
        try:
            self.folder: str | None = os.getcwd()
        except OSError:
            self.folder = None
        self.path = list(sys.path)
        self.variables = dict(os.environ)
        self.modules = dict(sys.modules)
        self.writes_no_bytecode = sys.dont_write_bytecode


def _switch(entering: ProjectEnvironment | None, leaving: ProjectEnvironment | None) -> None:
    if entering is not leaving:
        if leaving:
            leaving._revert()
        if entering:
            entering._apply()


def _restore(
    now: MutableMapping[str, Any], before: Mapping[str, Any], own: Mapping[str, Any]
) -> None:
    """Give each of the project's `own` keys the value that it had `before`, or remove it."""
    for name in own:
        if name in before:
            now[name] = before[name]
        else:
            now.pop(name, None)
