"""Gives each model the Python modules of its own folder, even if other models use the same names.

Python keeps one module of each name, in `sys.modules`. A model's modules are kept in its
`ModelModules` instead, and their `import` statements look there first, on any thread. Code that
looks a module up by name, as pickle does, finds a `_Proxy` in `sys.modules`. That forwards to the
module of the model that is calling.
"""

import builtins
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from weakref import WeakSet

from cortex.lib.wording import quote

_current_modules = ContextVar["ModelModules | None"]("modules", default=None)
_OWNER = "__cortex_modules__"  # the key of a module's `ModelModules` in its builtins


class ModelModules:
    """Holds the modules of one model's folder, or with no folder those that all models share."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._copied_from: dict[str, Path] = {}  # the folder of each shared module that it copies
        self._builtins = vars(builtins) | {"__import__": self._import, _OWNER: self}
        self._lock = threading.RLock()  # held while a module runs, so none is seen half made
        self._loaded: dict[str, ModuleType] = {}  # from when they begin to run
        self._ready: set[str] = set()  # the names of those that have finished running

    @contextmanager
    def running(self) -> Iterator[None]:
        """Mark the block as this model's work, so that libraries such as pickle use its modules."""
        token = _current_modules.set(self)
        try:
            yield
        finally:
            _current_modules.reset(token)

    def import_module(self, name: str) -> ModuleType:
        """Import a module as the model's own code would."""
        top = _top(name)
        if self.has(top):
            return self._load(name)
        if isinstance(sys.modules.get(top), _Proxy):
            return _SHARED._load(name)
        __import__(name)  # unlike import_module, it keeps importlib's frames out of tracebacks
        return sys.modules[name]

    def has(self, top: str) -> bool:
        """Tell whether a top-level module is in this folder. One that Python has imported wins."""
        if top in self._loaded:
            return True
        if self._folder is None or _is_imported_normally(top):
            return False
        if (spec := self._find(top)) is None:
            return False
        # As in Python, a folder with no __init__.py gives way to an installed package.
        return bool(spec.origin) or not getattr(PathFinder.find_spec(top), "origin", None)

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """Carry out an `import` statement in one of these modules."""
        package = (globals or {}).get("__package__")
        full = importlib.util.resolve_name("." * level + name, package)
        owner = self if self.has(_top(full)) else _SHARED
        if owner is _SHARED and not isinstance(sys.modules.get(_top(full)), _Proxy):
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        module = owner._load(full)
        if not fromlist:
            return owner._load(_top(full))
        if hasattr(module, "__path__"):
            for each in getattr(module, "__all__", ()) if "*" in fromlist else fromlist:
                if not hasattr(module, each) and owner._find(f"{full}.{each}"):
                    owner._load(f"{full}.{each}")
        return module

    def _find(self, name: str) -> ModuleSpec | None:
        if parent := name.rpartition(".")[0]:
            return PathFinder.find_spec(name, list(getattr(self._load(parent), "__path__", ())))
        if self._folder is None:
            return PathFinder.find_spec(name)
        # A model may have put folders of its own on sys.path.
        inner = (x for x in sys.path if Path(x).is_relative_to(self._folder))
        return PathFinder.find_spec(name, [str(self._copied_from.get(name, self._folder)), *inner])

    def _load(self, name: str) -> ModuleType:
        if name in self._ready:
            return self._loaded[name]
        parent, _, child = name.rpartition(".")
        with self._lock, self.running():
            package = self._load(parent) if parent else None
            if name in self._loaded:
                return self._loaded[name]
            if (spec := self._find(name)) is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            self._loaded[name] = module = importlib.util.module_from_spec(spec)
            vars(module)["__builtins__"] = self._builtins
            sys.modules.setdefault(name, _Proxy(name))
            try:
                assert spec.loader is not None
                spec.loader.exec_module(module)
            except BaseException:
                del self._loaded[name]
                raise
            if package:
                setattr(package, child, module)
            self._ready.add(name)
            return module


_SHARED = ModelModules(None)
_NO_MODULES = ModelModules(Path(os.devnull))  # for a caller that could be any of several models
# Like sys.modules, these are global to the process.
_models = WeakSet[ModelModules]()
_roots: list[Path] = []


def share_folders(*roots: Path) -> None:
    """Set the folders whose modules all models share. The first is the served folder."""
    _roots[:] = roots
    sys.meta_path.insert(0, _Finder)


def modules_of(folder: Path, implementation: str) -> ModelModules:
    """Return new modules for a model's folder, or the shared ones if it is the served folder."""
    if folder == _roots[0]:
        return _SHARED
    files = (*folder.glob("*.py"), *folder.glob("*/*.py"))
    names = {file.relative_to(folder).parts[0].removesuffix(".py") for file in files}
    modules, top = ModelModules(folder), _top(implementation)
    # A shared class may import the folder's modules, so the model needs its own copy of it.
    if names and top not in names and (root := _root_with(top)):
        modules._copied_from[top] = root
    # Where a shared module has the same name, move it out of sys.modules, behind a proxy.
    for name in filter(_root_with, (*names, *modules._copied_from)):
        for each in _imported_from_a_root(name):
            _SHARED._loaded[each], sys.modules[each] = sys.modules[each], _Proxy(each)
            _SHARED._ready.add(each)
        sys.modules.setdefault(name, _Proxy(name))
    _models.add(modules)
    return modules


def forget_shared(name: str) -> None:
    """Drop a shared module and those below it, so that the next import runs them again."""
    for each in _imported_from_a_root(name):
        del sys.modules[each]
    with _SHARED._lock:
        for each in [x for x in _SHARED._loaded if _is_within(x, name)]:
            _SHARED._ready.discard(each)
            del _SHARED._loaded[each]


def _root_with(top: str) -> Path | None:
    """Return the shared folder from which Python would import a top-level module, if any."""
    spec = PathFinder.find_spec(top)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else ()
    return next((Path(x).parent for x in places if Path(x).parent in _roots), None)


def _imported_from_a_root(name: str) -> list[str]:
    """List a module and those below it in `sys.modules`, if they come from a shared folder."""
    if not (_is_imported_normally(_top(name)) and _root_with(_top(name))):
        return []
    return [each for each in sys.modules.copy() if _is_within(each, name)]


def _is_imported_normally(top: str) -> bool:
    """Tell whether `sys.modules` has an ordinary module of this name, and not a proxy or none."""
    return not isinstance(sys.modules.get(top, _ABSENT), _Proxy)


class _Proxy(ModuleType):
    """Takes the place in `sys.modules` of all the modules that have one name."""

    def __getattribute__(self, key: str) -> Any:
        name = super().__getattribute__("__name__")
        if key == "__class__":
            return _Proxy
        owner = _owner_of(name)
        # Tools that look through sys.modules for a __file__ must not cause an import.
        is_inspection = key.startswith("__") and key != "__path__" and name not in owner._loaded
        if is_inspection:
            return super().__getattribute__(key)
        if name not in owner._loaded and not owner._find(_top(name)):
            raise AttributeError(
                f"the module {quote(name)} is some model's own, and this call is not known to "
                "be that model's; make it from the model's code, or with asyncio.to_thread"
            )
        module, inner = owner._load(name), f"{name}.{key}"
        if not hasattr(module, key) and inner in sys.modules and owner._find(inner):
            owner._load(inner)  # Python skipped it, as sys.modules has another model's proxy
        return getattr(module, key)

    def __setattr__(self, key: str, value: Any) -> None:
        if not isinstance(value, _Proxy):  # importlib sets a submodule's proxy on its package
            name = super().__getattribute__("__name__")
            setattr(_owner_of(name)._load(name), key, value)


_ABSENT = _Proxy("")


class _Finder:
    """Lets importlib find a model's module, and puts a `_Proxy` for it in `sys.modules`."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return a spec if the name is that of one of the calling model's modules."""
        if not _models or _is_imported_normally(_top(name)):
            return None
        owner = _owner_of(name)
        is_ours = owner.has(_top(name)) or _top(name) in sys.modules
        found = owner._find(name) if is_ours else None
        return found and ModuleSpec(name, cls, origin=found.origin)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        """Run the model's own module, and leave a proxy in the place of `module`."""
        name = module.__name__
        sys.modules[name] = _Proxy(name)
        _owner_of(name)._load(name)


def _owner_of(name: str) -> ModelModules:
    """Return the modules in which the caller finds `name`: its model's, or the shared ones."""
    caller = next((x.f_builtins[_OWNER] for x in _frames() if _OWNER in x.f_builtins), None)
    if caller := caller or _current_modules.get():
        return caller if caller.has(_top(name)) else _SHARED
    # No model is known to be calling. If only one has the module and no shared code is on the
    # stack, it must be that one.
    owners = [each for each in (_SHARED, *_models) if _top(name) in each._loaded]
    if not owners or any(_root_with(_top(x.f_globals.get("__name__", ""))) for x in _frames()):
        return _SHARED
    return owners[0] if len(owners) == 1 else _NO_MODULES


def _frames() -> Iterator[FrameType]:
    """Yield the calls that are under way on this thread, the innermost first, except our own."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if _top(frame.f_globals.get("__name__", "")) != "cortex":
            yield frame
        frame = frame.f_back


def _top(name: str) -> str:
    return name.partition(".")[0]


def _is_within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")
