"""Serves a class with seldon-core's own REST app and gRPC server.

Its command does the same, but listens on every interface.
"""

import json
import os
import signal
import sys
from importlib import import_module
from unittest.mock import Mock

from seldon_core import wrapper
from seldon_core.metrics import SeldonMetrics
from werkzeug.serving import make_server

sys.modules["seldon_core.gunicorn_utils"] = Mock()  # not used here, and it needs an old setuptools
parse_parameters = import_module("seldon_core.microservice").parse_parameters
name = sys.argv[1]
parameters = parse_parameters(json.loads(os.environ.get("PREDICTIVE_UNIT_PARAMETERS", "[]")))
instance, metrics = getattr(import_module(name), name)(**parameters), SeldonMetrics()
rest = make_server("127.0.0.1", 0, wrapper.get_rest_microservice(instance, metrics))
grpc = wrapper.get_grpc_server(instance, metrics)
port = grpc.add_insecure_port("127.0.0.1:0")
getattr(instance, "load", list)()
grpc.start()
signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that its metrics' process ends too
print(f"the port for gRPC is 127.0.0.1:{port}")
print(f"serving {name} at http://127.0.0.1:{rest.server_port}/predict", flush=True)
rest.serve_forever()
