"""An item is what one process does, and so the most that a crash can cost."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from multiprocessing.connection import Connection
from typing import Any


class Outcome(StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    CRASHED = "crashed"
    HUNG = "hung"
    STOPPED = "stopped"
    """The run ended first."""

    @property
    def is_failure(self) -> bool:
        return self in (Outcome.FAILED, Outcome.CRASHED, Outcome.HUNG)


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    detail: str = ""
    """One line."""
    data: dict[str, Any] = field(default_factory=dict)
    """What the item found, fit for JSON."""
    log: str = ""
    """The end of a failure's output."""


class Request(Enum):
    DEVICE = auto()
    SILENCE = auto()
    END_OF_SILENCE = auto()


class Turn:
    """An item's line to the supervisor."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def begin(self, step: str) -> None:
        """Names what a crash would interrupt, and shows that the item does not hang."""
        self._connection.send(step)

    def take_device(self) -> None:
        """Waits until no other item may fill the device's memory. That lasts to the item's end."""
        self._wait_for(Request.DEVICE)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """In this block, every other item is suspended. It follows `take_device`."""
        self.begin("timing")
        self._wait_for(Request.SILENCE)
        try:
            yield
        finally:
            self._connection.send(Request.END_OF_SILENCE)

    def _wait_for(self, request: Request) -> None:
        self._connection.send(request)
        self._connection.recv()


@dataclass(frozen=True)
class Item:
    name: str
    """Its stage, a slash, and what it is."""
    run: Callable[[Turn], Result]
    cores: int = 1
    """How many it keeps busy."""
    is_rehearsed: bool = False
    """Whether it is among the few of its stage that `--tiny` runs."""


def stage_of(name: str) -> str:
    return name.partition("/")[0]


def stand_in_for(stage: str) -> str:
    """The name of the one item that says why a stage's own items can't be listed."""
    return f"{stage}/all"


def lacking(*packages: str) -> Result | None:
    """The result of an item that needs these, if one is not installed."""
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return Result(Outcome.SKIPPED, f"needs {' and '.join(missing)}") if missing else None
