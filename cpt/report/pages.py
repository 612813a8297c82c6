"""Fills the templates. Everything that goes into one is escaped, unless it is a chart."""

import math
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("cpt.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "shade": shade}
    return environment.get_template(template).render(values)


def number(value: float | None, spec: str = ".3f") -> str:
    return "\u2013" if value is None or math.isnan(value) else format(value, spec).replace("-", "\u2212")


def shade(change: float | None, largest: float) -> str:
    """A style: blue below 0 and orange above. The root keeps small changes in sight beside large ones."""
    if not change or not largest or math.isnan(change):
        return ""
    strength = 0.6 * min(1, abs(change) / largest) ** 0.6
    return f"background:rgba({'238,119,51' if change > 0 else '0,119,187'},{strength:.2f})"
