"""The JSON file that holds the benchmark's results."""

from typing import NotRequired, TypedDict

FORMAT_VERSION = 1
STOCK, OURS, FROZEN, BY_HAND = "jax.jit", "optimize", "freeze", "by hand"


class Verdict(TypedDict, total=False):
    agrees: bool
    check: str


class Measurement(Verdict):
    ms: float
    spread: float
    # Only JAX's variants have these.
    temporary_bytes: NotRequired[int]
    lowering_seconds: NotRequired[float]
    compile_seconds: NotRequired[float]


class Environment(TypedDict):
    device: str
    platform: str
    versions: dict[str, str]
    tiny: bool
    jobs: int


class Document(Environment):
    version: int
    rows: dict[str, dict[str, Measurement]]
    """By the row's name, then by the variant's label."""
