"""Whether XLA has been asked for results that are the same in every run."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

OPTIONS = ("xla_gpu_exclude_nondeterministic_ops", "xla_gpu_deterministic_ops")
"""Either of them asks for it."""

_FLAG = re.compile(r"""(?<!\S)--(\w+)(?:=["']?(\w*))?""")


def is_asked_for(compiler_options: Mapping[str, object] | None = None) -> bool:
    """As in XLA, a compiler option overrides the flag of the same name."""
    settings = {**_xla_flags(), **(compiler_options or {})}
    return any(str(settings.get(name)).lower() in ("true", "1") for name in OPTIONS)


def _xla_flags() -> dict[str, str]:
    """`XLA_FLAGS` holds either the flags or the name of a file with them."""
    text = os.environ.get("XLA_FLAGS", "")
    if not text.lstrip().startswith("--") and os.path.isfile(text):
        text = Path(text).read_text(errors="replace")
    return {name: value or "true" for name, value in _FLAG.findall(text)}
