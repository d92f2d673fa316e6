"""The device that a module is rewritten for."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax

from stablehlo_passes.errors import PipelineError
from stablehlo_passes.framework import determinism
from stablehlo_passes.framework.trials import Trials

NO_TF32 = "NVIDIA_TF32_OVERRIDE=0 asks for full precision in f32 products, which fusing would lose"

Version = tuple[int, ...]

_ASSUMED_CAPABILITY = 90
_CUDA = re.compile(r"cuda(?::sm_(\d{2,3})[af]?)?((?:,[^,]*)*)")
_CUDNN = re.compile(r"cudnn=(\d{1,3})\.(\d{1,3})(?:\.(\d{1,3}))?")


@dataclass(frozen=True)
class Target:
    """Prints as the text that `parse` reads."""

    platform: Literal["cpu", "cuda"]
    capability: int = 0
    """CUDA's compute capability, as the 90 in `sm_90`."""
    cudnn: Version | None = None
    """The version of cuDNN that will run the module. None is the one on this machine."""
    deterministic: bool = False
    """Whether XLA will be asked for the same results in every run."""
    is_assumed: bool = field(default=False, compare=False)
    """Whether the capability is a guess, since none was stated and this machine has no GPU."""
    trials: Trials | None = field(default=None, compare=False, repr=False)
    """Present where the module is rewritten to be run, so that calls can be tried first."""

    def __str__(self) -> str:
        if not self.is_cuda:
            return "cpu"
        cudnn = f",cudnn={spelled(self.cudnn)}" if self.cudnn else ""
        return f"cuda:sm_{self.capability}{cudnn}{',deterministic' * self.deterministic}"

    @property
    def is_cuda(self) -> bool:
        return self.platform == "cuda"

    @staticmethod
    def parse(text: str | None, compiler_options: Mapping[str, object] | None = None) -> "Target":
        """Read `cpu`, `cuda`, `cuda:sm_90` or `cuda:sm_90,cudnn=9.12,deterministic`.

        None is JAX's default device. `XLA_FLAGS` and `compiler_options` may ask for determinism.
        """
        if text is None:
            return Target.of_device(_default_device()).under(compiler_options)
        target = Target.as_stated(text)
        if target.is_assumed and (gpu := _local_gpu()):
            target = replace(target, capability=gpu.capability, is_assumed=False)
        return target.under(compiler_options)

    @staticmethod
    def as_stated(text: str) -> "Target":
        """What the text alone says. Unlike `parse`, this never starts JAX's devices."""
        if text == "cpu":
            return Target("cpu")
        if not isinstance(text, str) or not (match := _CUDA.fullmatch(text)):
            expected = "cpu, cuda or cuda:sm_90 and so on"
            raise PipelineError(f"unknown target {text!r}: expected {expected}")
        target = Target("cuda", int(match[1] or _ASSUMED_CAPABILITY), is_assumed=not match[1])
        for setting in match[2].split(",")[1:]:
            if setting == "deterministic":
                target = replace(target, deterministic=True)
            elif version := _CUDNN.fullmatch(setting):
                target = replace(target, cudnn=tuple(map(int, version.groups(default="0"))))
            else:
                expected = f"deterministic, or cudnn=9.12.1 and so on, not {setting!r}"
                raise PipelineError(f"unknown target {text!r}: after a comma comes {expected}")
        return target

    def under(self, compiler_options: Mapping[str, object] | None) -> "Target":
        """With the determinism that these options, or `XLA_FLAGS`, ask for."""
        is_asked = self.is_cuda and determinism.is_asked_for(compiler_options)
        return replace(self, deterministic=True) if is_asked else self

    @staticmethod
    def of_device(device: Any) -> "Target":
        """Anything but an NVIDIA GPU gets the portable treatment of `cpu`."""
        match = re.fullmatch(r"(\d+)\.(\d)", str(getattr(device, "compute_capability", "")))
        return Target("cuda", int(match[1] + match[2])) if match else Target("cpu")


def spelled(version: Version) -> str:
    return ".".join(map(str, version))


def allows_tf32() -> bool:
    """False if the user has told NVIDIA's libraries never to round f32 operands to TF32."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def _default_device() -> Any:
    chosen = jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def _local_gpu() -> Target | None:
    try:
        return Target.of_device(jax.local_devices(backend="cuda")[0])
    except RuntimeError:
        return None
