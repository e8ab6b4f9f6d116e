"""ONNX Runtime, imported with its telemetry off."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when the library loads

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

ort.disable_telemetry_events()

__all__ = ["InvalidArgument", "ort"]
