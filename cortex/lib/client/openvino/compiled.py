"""A network that has been compiled for a device, for any number of threads."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from cortex.lib.client.openvino.runtime import ov
from cortex.lib.tensor.signature import Array

MAX_CHECKED = 16384  # shapes that are remembered to fit

Sizes = tuple[tuple[int, ...], ...]


class Compiled:
    """Each method raises RuntimeError."""

    def __init__(
        self, core: Any, network: Any, device: str, properties: Mapping[str, object]
    ) -> None:
        self.compiled = core.compile_model(network, device, dict(properties))
        self._is_static = all(port.partial_shape.is_static for port in network.inputs)
        self._outputs = range(len(network.outputs))
        self._idle = [self.compiled.create_infer_request()]  # each use is one step
        # A check would hold the input to both branches, though only one of them runs.
        has_branches = any(each.get_type_name() == "If" for each in network.get_ops())
        self._checking = threading.Lock()  # guards the one below, and changes to the last
        self._trial = None if self._is_static or has_branches else network.clone()
        self._checked: set[Sizes] = set()

    def check(self, sizes: Sizes) -> None:
        """Where a size is open, the CPU plugin would multiply matrices that do not fit."""
        if self._trial is None or sizes in self._checked:
            return
        with self._checking:
            for parameter, shape in zip(self._trial.get_parameters(), sizes, strict=True):
                parameter.set_partial_shape(ov.PartialShape(list(shape)))
            self._trial.validate_nodes_and_infer_types()
            if len(self._checked) >= MAX_CHECKED:
                self._checked.clear()
            self._checked.add(sizes)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """It copies both ways: OpenVINO wants memory that it may write, and uses it again."""
        try:
            request = self._idle.pop()
        except IndexError:
            request = self.compiled.create_infer_request()
        for at, array in enumerate(arrays):
            tensor = request.get_input_tensor(at)
            if not self._is_static:
                tensor.shape = array.shape
            tensor.data[...] = array
        request.infer(share_outputs=True)
        outputs = [request.get_output_tensor(at).data.copy() for at in self._outputs]
        self._idle.append(request)  # but not one that has failed
        return outputs
