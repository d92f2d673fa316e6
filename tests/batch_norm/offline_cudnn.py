"""Prints how many engines cuDNN offers for each call and an architecture, without a GPU.

It runs as a process of its own, since it loads a stand-in for the driver.
"""

import itertools
import json
import sys
from unittest import mock

from stablehlo_passes.backends.cudnn.batch_norm.calls import (
    DATA_TYPES,
    Activation,
    BatchNormCall,
    Kind,
)
from stablehlo_passes.backends.cudnn.batch_norm.graphs import graph_of
from stablehlo_passes.backends.cudnn.handler.backend import Descriptor
from stablehlo_passes.backends.cudnn.handler.enums import CUDNN
from stablehlo_passes.ir import TensorType
from tests.cudnn import stand_ins

SHAPES = [(256, 56, 56, 64), (256, 7, 7, 2048), (2, 8), (65540, 8)]
H100 = b"""{
    "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0,
    "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 132,
    "warpSize": 32, "maxCtasPerSM": 32, "maxClusterSize": 16, "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048, "maxBlockSize": [1024, 1024, 64], "regsPerBlock": 65536,
    "maxGridSize": [2147483647, 65535, 65535], "maxRegistersPerSM": 65536,
    "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0,
    "totalGlobalMem": 84942979072, "l2CacheSize": 52428800, "memoryBusWidth": 5120,
    "smClockRateKHz": 1980000, "memClockRateKHz": 2619000
}"""
DIFFERENCES = {80: {"maxClusterSize": 0, "maxSharedMemoryPerBlockOptin": 166912}}


def main(folder, capability):
    stand_ins.load_for_planning(folder)
    properties = json.loads(H100) | {"deviceVer": capability * 10} | DIFFERENCES.get(capability, {})
    device = Descriptor("DEVICEPROP", JSON_REPRESENTATION=json.dumps(properties).encode() + b"\0")

    def engines(call):
        return len(list(graph_of(call).engine_configs(device)))

    for kind, shape, dtype, activation in itertools.product(Kind, SHAPES, DATA_TYPES, Activation):
        if kind is not Kind.INFERENCE or activation is Activation.NONE:
            call = BatchNormCall(kind, TensorType(shape, dtype), activation, 1e-5)
            print(f"{kind.name} {call.data} {activation}: {engines(call)}")
    with mock.patch.dict(CUDNN, POINTWISE_CMP_GT=CUDNN["POINTWISE_MUL"]):
        call = BatchNormCall(Kind.TRAINING, call.data, Activation.RELU, 1e-5)
        print(f"a ReLU with the wrong test: {engines(call)}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
