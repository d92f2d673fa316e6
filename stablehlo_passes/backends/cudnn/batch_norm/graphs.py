"""Each batch-norm call as a graph of cuDNN operations."""

from stablehlo_passes.backends.cudnn.batch_norm.calls import Activation, BatchNormCall, Kind
from stablehlo_passes.backends.cudnn.handler.backend import Descriptor
from stablehlo_passes.backends.cudnn.handler.graph import Graph
from stablehlo_passes.ir.types import BOOL, F32


def graph_of(call: BatchNormCall) -> Graph:
    tensors = _Tensors(call)
    {Kind.INFERENCE: _inference, Kind.TRAINING: _training, Kind.GRAD: _grad}[call.kind](tensors)
    return tensors.graph


class _Tensors:
    """A call's operands and results by name, as NHWC tensors of a graph."""

    def __init__(self, call: BatchNormCall) -> None:
        self.call = call
        self.graph = Graph()
        self._buffers = list(call.operands | call.results)
        batch = call.data.shape[0] if len(call.data.shape) > 1 else 1
        self._dims = (batch, call.channels, call.samples // batch, 1)

    def data(self, name: str | None = None) -> Descriptor:
        """Without a name, a tensor that never reaches memory."""
        dtype = BOOL if name == "mask" else self.call.data.dtype
        return self.graph.tensor(self._dims, dtype, self._buffers.index(name) if name else None)

    def wide(self) -> Descriptor:
        return self.graph.tensor(self._dims, F32, None)

    def vector(self, name: str) -> Descriptor:
        return self.graph.tensor((1, self.call.channels, 1, 1), F32, self._buffers.index(name))


def _inference(tensors: _Tensors) -> None:
    """Not every cuDNN 9 has an engine for its own inference operation."""
    pointwise, vector = tensors.graph.pointwise, tensors.vector
    centered = pointwise("SUB", tensors.wide(), tensors.data("x"), vector("mean"))
    normalized = pointwise("MUL", tensors.wide(), centered, vector("inv_stddev"))
    scaled = pointwise("MUL", tensors.wide(), normalized, vector("scale"))
    pointwise("ADD", tensors.data("y"), scaled, vector("offset"))


def _training(tensors: _Tensors) -> None:
    graph, activation = tensors.graph, tensors.call.activation
    y = tensors.data("y" if activation is Activation.NONE else None)
    # The kernel's only variance is the running one. With a factor of one that is the batch's own,
    # and the previous statistics, for which the scale stands in, count for nothing.
    graph.operation(
        "NORM_FORWARD",
        MODE="BATCH_NORM",
        PHASE="NORM_FWD_TRAINING",
        XDESC=tensors.data("x"),
        SCALE_DESC=tensors.vector("scale"),
        BIAS_DESC=tensors.vector("offset"),
        EPSILON_DESC=graph.scalar(tensors.call.epsilon),
        EXP_AVG_FACTOR_DESC=graph.scalar(1.0),
        INPUT_RUNNING_MEAN_DESC=tensors.vector("scale"),
        INPUT_RUNNING_VAR_DESC=tensors.vector("scale"),
        OUTPUT_RUNNING_MEAN_DESC=tensors.vector("mean"),
        OUTPUT_RUNNING_VAR_DESC=tensors.vector("unbiased_variance"),
        MEAN_DESC=tensors.vector("mean"),
        INV_VARIANCE_DESC=tensors.vector("inv_stddev"),
        YDESC=y,
    )
    if activation is Activation.ADD_RELU:
        y = graph.pointwise("ADD", tensors.data(), y, tensors.data("residual"))
    if activation is not Activation.NONE:
        y = graph.pointwise("RELU_FWD", tensors.data("y"), y)
        graph.pointwise("CMP_GT", tensors.data("mask"), y, graph.scalar(0.0))


def _grad(tensors: _Tensors) -> None:
    graph, activation = tensors.graph, tensors.call.activation
    dy = tensors.data("dy")
    if activation is not Activation.NONE:
        masked = tensors.data("dresidual" if activation is Activation.ADD_RELU else None)
        dy = graph.pointwise("MUL", masked, dy, tensors.data("mask"))
    graph.operation(
        "NORM_BACKWARD",
        MODE="BATCH_NORM",
        XDESC=tensors.data("x"),
        DYDESC=dy,
        SCALE_DESC=tensors.vector("scale"),
        MEAN_DESC=tensors.vector("mean"),
        INV_VARIANCE_DESC=tensors.vector("inv_stddev"),
        DXDESC=tensors.data("dx"),
        DSCALE_DESC=tensors.vector("dscale"),
        DBIAS_DESC=tensors.vector("doffset"),
    )
