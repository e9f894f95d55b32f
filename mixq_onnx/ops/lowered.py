"""The base of the small ops that are no TensorRT plugins."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from onnx import FunctionProto

from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.op import Op
from mixq_onnx.ops.schema import THIRD_VERSION


class LoweredOp(Op):
    """TensorRT fuses such steps itself, so an engine gets the nodes of the op's function."""

    is_plugin: ClassVar[bool] = False
    min_opset: ClassVar[int] = 13
    version: ClassVar[str] = THIRD_VERSION

    def function(self, opset: int) -> FunctionProto:
        b = Builder(opset)
        return self._function_of(b, self.lower(b, self.inputs))

    def fixed_sizes(self, options: Mapping[str, Any]) -> dict[str, int]:
        return {"K": options["width"]} if "width" in self.options else {}

    @abstractmethod
    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the outputs. `inputs` also has the attributes."""
