"""Filling the HTML templates."""

from typing import Any


def fill(template: str, **values: Any) -> str:
    """Return a template of this package with the values in it. All of their text is escaped."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader("fedpriv.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return templates.get_template(template).render(**values)
