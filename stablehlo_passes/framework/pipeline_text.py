"""Parses pipeline text, such as `simplify,pad-for-tensor-cores{multiple=16},default`."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from stablehlo_passes.errors import PipelineError
from stablehlo_passes.framework.passes import Pass, option_name

_STEP = re.compile(r"\s*([\w.-]+)\s*(?:\{([^{}]*)\}\s*)?(?:,(?!\s*\Z)|\Z)")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_KINDS = {bool: "true or false", int: "an integer", float: "a number"}


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    known = sorted(known)
    if close := difflib.get_close_matches(name, known, n=1):
        return f"; did you mean '{close[0]}'?"
    return f"; the choices are {', '.join(known)}" if known else "; there are none"


def split(text: str) -> Iterator[tuple[str, dict[str, str | None]]]:
    """Gives the name and the options of each step. An option without a value has None."""
    position = 0
    while position < len(text):
        step = _STEP.match(text, position)
        if step is None:
            raise PipelineError(
                f"can't read the pipeline from {text[position:]!r}: expected a,b{{option=1}}"
            )
        position = step.end()
        settings = re.sub(r"\s*=\s*", "=", step[2] or "").replace(",", " ").split()
        parts = (setting.partition("=") for setting in settings)
        yield step[1], {key: value if equals else None for key, equals, value in parts}


def configure(steps: list[Pass], options: dict[str, str | None], owner: str) -> list[Pass]:
    """Give each option to every pass that has it."""
    known = {option_name(field) for step in steps for field in dataclasses.fields(step)}
    for key in options:
        if key not in known:
            raise PipelineError(f"'{owner}' has no option '{key}'{suggestion(key, known)}")
    return [
        dataclasses.replace(
            step,
            **{
                field.name: _value(field, options[option_name(field)], owner)
                for field in dataclasses.fields(step)
                if option_name(field) in options
            },
        )
        for step in steps
    ]


def _value(field: dataclasses.Field[Any], text: str | None, owner: str) -> Any:
    kind: type[Any] = type(field.default)
    try:
        if kind is bool:
            return text is None or _BOOLEANS[text.lower()]
        if text is not None:
            return kind(text)
    except (KeyError, ValueError):
        pass
    raise PipelineError(
        f"option '{option_name(field)}' of '{owner}' takes {_KINDS.get(kind, 'a value')}, "
        f"not {text or ''!r}"
    )
