"""Loads and unloads model versions in the order that TF Serving's source does.

It follows server_core.cc, servable_state_monitor.cc, aspired_versions_manager.cc and
availability_preserving_policy.cc. TF Serving works in the background, on timers. Here that work
advances by one step for each call that the server gets, so a client that does not wait is always
too early, and no test sleeps.
"""

import threading
from pathlib import Path

import grpc


class StatusError(Exception):
    """Fails a call, or a load. Its arguments are the name of a status code, and a message."""


def status_of(error):
    """Return the fields of a StatusProto for a StatusError, or for None."""
    code, text = error.args if error else ("OK", "")
    return {"error_code": grpc.StatusCode[code].value[0], "error_message": text}


class Servables:
    """The versions of one server. `load(folder)` gives a model, or raises StatusError."""

    def __init__(self, load, models):
        self.models = models  # {name: {version: model}}, of those that are available
        self._load = load
        self._lock = threading.RLock()  # guards all below
        self._config = None  # {name: (base path, versions)}, after the first reload
        self._states = {}  # {(name, version): (state, StatusError or None)}; none is ever forgotten
        self._failed = set()  # they are not tried again while the config still lists them
        self._events = []  # (name, state)

    def status(self, name):
        """Return the version, state and error of each version that the name has ever had."""
        with self._lock:
            known = {at: x for (each, at), x in self._states.items() if each == name}
            known |= dict.fromkeys(self.models.get(name, ()), ("AVAILABLE", None))
        if not known:
            raise StatusError("NOT_FOUND", f"Could not find any versions of model {name}")
        return [(version, *known[version]) for version in sorted(known, reverse=True)]

    def reload(self, configs):
        """Replace the list. Wait only until one version of each new name has loaded or ended."""
        with self._lock:
            new = {each.name for each in configs} - set(self._config or ())
            if self._config is None:
                new -= set(self.models)
            self._config = {
                each.name: (Path(each.base_path), set(each.model_version_policy.specific.versions))
                for each in configs
            }
            self._events, reached = [], {}
            while new - reached.keys():
                if not self.step():
                    raise StatusError("DEADLINE_EXCEEDED", "TF Serving would never have answered")
                reached = {x: state for x, state in self._events if state in ("AVAILABLE", "END")}
        if count := [reached[name] for name in new].count("END"):
            raise StatusError("UNKNOWN", f"{count} servable(s) did not become available")

    def step(self):
        """Make one change of state, and return whether there was any to make."""
        with self._lock:
            if self._config is None or not all(x.exists() for x, _ in self._config.values()):
                return False
            aspired = {
                (name, int(folder.name)): folder
                for name, (base, versions) in self._config.items()
                for folder in base.iterdir()
                if folder.name.isdecimal() and int(folder.name) in versions
            }
            self._failed &= aspired.keys()
            for key, (state, _) in self._states.items():
                if state == "UNLOADING":
                    return self._enter(key, "END")
                if state == "LOADING":
                    return self._finish_loading(key, aspired.get(key))
            available = {(name, at) for name, versions in self.models.items() for at in versions}
            for key in sorted(available - aspired.keys()):
                wanted = {each for each in aspired if each[0] == key[0]}
                is_the_last = len(self.models[key[0]]) == 1
                if not (wanted and is_the_last):
                    del self.models[key[0]][key[1]]
                    if is_the_last:
                        del self.models[key[0]]
                    return self._enter(key, "UNLOADING")
            for key in sorted(aspired.keys() - available - self._failed, reverse=True):
                has_started = self._states.get(key, ("END",))[0] == "START"
                return self._enter(key, "LOADING" if has_started else "START")
            return False

    def _finish_loading(self, key, folder):
        try:
            if folder is None:
                raise StatusError("NOT_FOUND", "Could not find SavedModel .pb")
            model = self._load(folder)
        except StatusError as refusal:
            self._failed.add(key)
            return self._enter(key, "END", refusal)
        self.models.setdefault(key[0], {})[key[1]] = model
        return self._enter(key, "AVAILABLE")

    def _enter(self, key, state, error=None):
        self._states[key] = state, error
        self._events.append((key[0], state))
        return True
