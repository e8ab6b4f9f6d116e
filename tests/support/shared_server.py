"""Starts one server for all of a module's tests, as each start takes a second or two."""

from contextlib import contextmanager

from tests.support import models
from tests.support.server import Server
from tests.support.statsd import StatsdSink


@contextmanager
def shared_server(tmp_path_factory, files, *arguments, env=None, grpc=True):
    """Yield a server for a project made of these files."""
    folder = tmp_path_factory.mktemp("shared")
    project = models.write_files(folder / "project", files)
    with StatsdSink() as statsd:
        flags = ["--port", 0, "--statsd", statsd.address] + ["--grpc-port", 0] * grpc
        flags += ["--cache-dir", folder / "cache", "--state-dir", folder / "state"]
        with Server([project, *flags, *arguments], {"CORTEX_ENGINE": None} | (env or {})) as server:
            server.statsd, server.folder = statsd, project
            yield server.ready()
