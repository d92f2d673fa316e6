import sys
import time

started = time.monotonic()  # Importing JAX takes seconds, which belong to the budget.

try:
    from benchmarks.proof.command import main
except ModuleNotFoundError as error:
    advice = "set PYTHON to one that has this project's dependencies"
    print(f"gpu-proof: error: {sys.executable} lacks {error.name}; {advice}", file=sys.stderr)
    sys.exit(2)

sys.exit(main(started=started))
