"""Sizes, durations and rates as people read them."""


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.{0 if unit == 'B' or abs(count) >= 100 else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_seconds(seconds: float) -> str:
    for size, unit in ((86_400, "days"), (3_600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def format_rate(per_second: float) -> str:
    return f"{per_second:,.0f}/s" if abs(per_second) >= 100 else f"{per_second:.3g}/s"


def format_ms(ms: float) -> str:
    size, unit = (1000, "s") if abs(ms) >= 1000 else (1, "ms") if abs(ms) >= 1 else (0.001, "µs")
    value = ms / size
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f} {unit}"
