"""Results with made-up times."""


def row(stock=100, ours=50, by_hand=None, frozen=None):
    times = {"jax.jit": stock, "optimize": ours, "freeze": frozen, "by hand": by_hand}
    compiled = {"temporary_bytes": 0, "lowering_seconds": 1.0, "compile_seconds": 2.0}
    return {
        label: {"ms": ms, "spread": 0.0, **compiled}
        for label, ms in times.items()
        if ms is not None
    }


def environment(**changes):
    return {
        "device": "made-up device",
        "platform": "made-up platform",
        "versions": {"jax": "1", "flax": "2"},
        "tiny": True,
        "jobs": 4,
    } | changes


def document(**rows):
    return {"version": 1, **environment(), "rows": rows}
