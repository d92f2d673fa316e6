"""The package's exceptions, and the reasons for which a rewrite is declined."""

import enum
from collections.abc import Iterable
from typing import Self


class Error(Exception):
    """The base of every exception that this package raises on purpose."""


class InputError(Error):
    """A module, or an argument for one, can't be read or used."""


class PipelineError(Error):
    """A pipeline, a pass option or a target is malformed or unknown."""


class PassError(Error):
    """A pass failed, or left an invalid module. This is a bug in the pass."""


class MismatchError(Error):
    """The rewritten program's results differ from the original's by more than rounding."""


class RequirementError(Error):
    """A pass that was listed in `require` did not fire, or declined something."""


class DeviceError(Error, RuntimeError):
    """JAX could not start its devices, or a trial has shown that the program can't go on with one.

    No fallback helps then. Like JAX's own error for a failed start, it is a `RuntimeError`.
    """


class JaxVersionError(Error):
    """The installed JAX lacks something that one feature relies on."""


class Cause(enum.StrEnum):
    """Why a rewrite was declined. The short form of a report shows only the obstacles."""

    OBSTACLE = "obstacle"
    """Something is in the way that the model's author may be able to change."""
    NO_GAIN = "no-gain"
    INHERENT = "inherent"
    """It follows from what the model computes, so there is nothing to change."""


class Reason(str):
    """A remark's text, with what the report must know about it. Any plain text can stand for one.

    `remedy` says what to change, as an imperative without a full stop. `saves` is the time that
    this would save in each call. Without it, the cost model prices the work on the op's result.
    """

    cause: Cause
    remedy: str | None
    saves: float | None

    def __new__(
        cls,
        text: str,
        cause: Cause = Cause.OBSTACLE,
        *,
        remedy: str | None = None,
        saves: float | None = None,
    ) -> Self:
        reason = super().__new__(cls, text)
        reason.cause, reason.remedy, reason.saves = cause, remedy, saves
        return reason


class Declined(Exception):
    """Raised in a pass that could not prove a rewrite right or worthwhile.

    It never leaves the pass: its reasons become one remark in the report.
    """

    def __init__(self, *reasons: str) -> None:
        self.reasons = list(dict.fromkeys(reasons))
        super().__init__(". Also, ".join(map(str, self.reasons)))


def decline_if_any(reasons: Iterable[str]) -> None:
    """One remark with all of them, so that mending the first does not just uncover the next."""
    if found := list(reasons):
        raise Declined(*found)
