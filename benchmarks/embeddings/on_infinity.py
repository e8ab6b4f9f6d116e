"""Starts Infinity with its ONNX engine, on one thread.

By default ONNX Runtime pins a thread to each core of the machine, whatever the process is allowed.
`optimum` imports a module that PyTorch has emptied, and that only an export would use.
"""

import sys
from unittest.mock import MagicMock

import onnxruntime
import torch.onnx  # noqa: F401


class OneThreadSession(onnxruntime.InferenceSession):
    def __init__(self, path, sess_options=None, **options):
        sess_options = sess_options or onnxruntime.SessionOptions()
        sess_options.intra_op_num_threads = 1
        super().__init__(path, sess_options, **options)


onnxruntime.InferenceSession = OneThreadSession
sys.modules["torch.onnx.symbolic_opset14"] = MagicMock()

from infinity_emb.cli import cli  # noqa: E402

cli()
