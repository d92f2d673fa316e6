"""Says what long work is at: on one line of a terminal, or else through `logging`."""

import contextlib
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from contextvars import ContextVar

logger = logging.getLogger("stablehlo_passes")

_ERASE_LINE = "\r\x1b[K"
_open_steps: ContextVar[tuple[str, ...]] = ContextVar("open_steps", default=())


@contextlib.contextmanager
def step(description: str) -> Iterator[None]:
    """Steps nest, as in `tuning: compiling`. The outermost leaves the terminal as it found it."""
    outer = _open_steps.get()
    steps = (*outer, description)
    on_terminal = _is_terminal()
    if on_terminal:
        _show(steps)
    else:
        logger.info("%s", ": ".join(steps))
    token = _open_steps.set(steps)
    try:
        yield
    finally:
        _open_steps.reset(token)
        if on_terminal:
            _show(outer)


def log_to_stderr() -> None:
    """For the commands, whose users can't configure `logging`."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("stablehlo-passes: %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def _show(steps: tuple[str, ...]) -> None:
    """A line that wrapped could not be erased."""
    line = f"stablehlo-passes: {': '.join(steps)}" if steps else ""
    print(
        _ERASE_LINE + line[: shutil.get_terminal_size().columns - 1],
        end="",
        file=sys.stderr,
        flush=True,
    )
