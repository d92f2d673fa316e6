"""A report's opening: how much faster the program will be, and the change that would help most."""

from stablehlo_passes.framework.reporting.entries import WHOLE_PROGRAM, Advice, Findings


def verdict(report: Findings) -> str:
    return " ".join(filter(None, (_outcome(report), next_step(report))))


def next_step(report: Findings) -> str | None:
    if report.advice:
        return f"What would help most: {with_gain(report.advice[0])}."
    if report.declines(WHOLE_PROGRAM):
        return None
    if not all(entry.is_negligible for entry in report.declines()):
        return "The declines say what is in the way."
    if not report.target.startswith("cuda") and not report.summary:
        return 'Most gains are on NVIDIA GPUs: target="cuda" shows them, also without one.'
    return None


def with_gain(advice: Advice) -> str:
    gain = f", for about {advice.speed_up - 1:.0%} more speed" if advice.speed_up else ""
    return advice.text + gain


def _outcome(report: Findings) -> str:
    if not report.summary:
        return "No faster: nothing will change."
    factor, done = report.estimated_speed_up, ", ".join(report.summary)
    if factor is None:
        return f"Rewritten, with no estimate of the gain: {done}."
    larger, direction = (factor, "faster") if factor >= 1 else (1 / factor, "slower")
    figure = f"{larger:.{0 if larger >= 10 else 1}f}"
    return (
        f"About {'as fast' if figure == '1.0' else f'{figure}x {direction}'} (estimated): {done}."
    )
