"""Writes api.md from the docstrings of the public names."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import jaxlayers as jl

PAGE_PATH = Path(__file__).with_name("api.md")
_INTRODUCTION = """# API

<!-- build_api.py writes this page from the docstrings. -->

The examples assume `import jax`, `import jax.numpy as jnp` and `import jaxlayers as jl`. Layers take JAX or NumPy
arrays of float32, float64, bfloat16 or float16. A bad argument raises `ValueError`, or `TypeError` for a wrong kind of
value, while tracing.
"""


def _format_signature(name: str, function: Any) -> str:
    """Formats the signature of `function` without annotations, since the argument descriptions give the types."""
    parameters = [param.replace(annotation=param.empty) for param in inspect.signature(function).parameters.values()]
    text = re.sub(r"<class 'jax\.numpy\.(\w+)'>", r"jnp.\1", str(inspect.Signature(parameters)))
    return f"`jl.{name}{text}`".replace("'", '"')


def _format_paragraph(text: str) -> str:
    heading, _, indented_body = text.partition(":\n")
    body = textwrap.dedent(indented_body)
    if heading == "Args":
        return re.sub(r"^(\S+):", r"- `\1`:", body, flags=re.MULTILINE)
    if heading == "Example":
        return f"```pycon\n{body}\n```"
    return f"**{heading}:** {body}" if heading in ("Returns", "Raises", "Reference") else text


def _format_section(name: str) -> str:
    member = getattr(jl, name)
    synopsis = (
        _format_signature(name, member)
        if callable(member)
        else ", ".join(f"`jl.{name}.{export}`" for export in member.__all__)
    )
    return "\n\n".join(
        [f"## {name}", synopsis, *map(_format_paragraph, inspect.cleandoc(member.__doc__).split("\n\n"))]
    )


def render_page() -> str:
    table_of_contents = ", ".join(f"[{name}](#{name})" for name in jl.__all__)
    return "\n\n".join([f"{_INTRODUCTION}\n{table_of_contents}", *map(_format_section, jl.__all__)]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
