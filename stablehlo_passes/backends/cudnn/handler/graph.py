"""Builds a graph of cuDNN operations, and finds an execution plan for it."""

import ctypes
import itertools
from collections.abc import Iterator
from typing import Any

from stablehlo_passes.backends.cudnn.handler.backend import CudnnError, Descriptor, Handle
from stablehlo_passes.ir.types import BF16, BOOL, F16, F32, DType

_DATA_TYPES = {F32: "DATA_FLOAT", F16: "DATA_HALF", BF16: "DATA_BFLOAT16", BOOL: "DATA_BOOLEAN"}
_ALIGNMENT = 16
"""In bytes. XLA gives every buffer at least this."""


class Graph:
    def __init__(self) -> None:
        self.sources: dict[int, int | ctypes.c_float] = {}
        """By tensor id, an index into the call's operands and then its results, or a scalar."""
        self._ids = itertools.count(1)
        self._operations: list[Descriptor] = []

    def tensor(
        self, dims: tuple[int, int, int, int], dtype: DType, source: int | ctypes.c_float | None
    ) -> Descriptor:
        """`dims` are N, C, H and W, stored as NHWC. Without a source, it never reaches memory."""
        _, channels, height, width = dims
        tensor_id = next(self._ids)
        if source is not None:
            self.sources[tensor_id] = source
        return Descriptor(
            "TENSOR",
            UNIQUE_ID=tensor_id,
            DATA_TYPE=_DATA_TYPES[dtype],
            DIMENSIONS=dims,
            STRIDES=(height * width * channels, 1, width * channels, channels),
            BYTE_ALIGNMENT=4 if isinstance(source, ctypes.c_float) else _ALIGNMENT,
            IS_VIRTUAL=source is None,
            IS_BY_VALUE=isinstance(source, ctypes.c_float),
        )

    def scalar(self, number: float) -> Descriptor:
        return self.tensor((1, 1, 1, 1), F32, ctypes.c_float(number))

    def operation(self, kind: str, **attributes: Any) -> None:
        self._operations.append(Descriptor(f"OPERATION_{kind}", **attributes))

    def pointwise(self, mode: str, result: Descriptor, *operands: Descriptor) -> Descriptor:
        """Computes in f32, and gives `result`."""
        function = Descriptor("POINTWISE", MODE=f"POINTWISE_{mode}", MATH_PREC="DATA_FLOAT")
        inputs = dict(zip(("XDESC", "BDESC"), operands, strict=False))
        self.operation("POINTWISE", PW_DESCRIPTOR=function, YDESC=result, **inputs)
        return result

    def engine_configs(self, device: Handle | Descriptor) -> Iterator[Descriptor]:
        """cuDNN's suggestions, the best first. A device's properties can stand in for a handle."""
        on_device = isinstance(device, Handle)
        handle, properties = ({"HANDLE": device}, {}) if on_device else ({}, {"DEVICEPROP": device})
        graph = Descriptor("OPERATIONGRAPH", OPS=self._operations, **handle)
        for mode in ("HEUR_MODE_A", "HEUR_MODE_FALLBACK"):
            heuristic = Descriptor("ENGINEHEUR", OPERATION_GRAPH=graph, MODE=mode, **properties)
            yield from heuristic.descriptors("RESULTS", "ENGINECFG")

    def plan(self, handle: Handle) -> Descriptor:
        failure = CudnnError("cuDNN has no engine for it")
        for config in self.engine_configs(handle):
            try:
                return Descriptor("EXECUTION_PLAN", HANDLE=handle, ENGINE_CONFIG=config)
            except CudnnError as error:
                failure = error
        raise failure
