"""Files that a reader sees whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if the block ends without an exception."""
    final = path.resolve()
    with tempfile.TemporaryDirectory(dir=final.parent, prefix=".stablehlo-passes-") as folder:
        draft = Path(folder, final.name)
        yield draft
        if final.exists():
            shutil.copymode(final, draft)
        draft.replace(final)
