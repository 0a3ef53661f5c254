"""A figure beside its target."""

import math


def report(name, figure, least=-math.inf, most=math.inf):
    """Prints it, and returns whether it meets the target."""
    met = least <= figure <= most
    target = f"{most:g} or less" if most < math.inf else f"{least:g} or more"
    print(f"{name}: {figure:,.2f} (target {target}){'' if met else '  MISS'}", flush=True)
    return met
