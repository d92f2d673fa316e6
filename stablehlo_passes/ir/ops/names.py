"""What the views share."""

Dims = tuple[int, ...]


def in_stablehlo(names: str) -> tuple[str, ...]:
    return tuple(f"stablehlo.{name}" for name in names.split())
