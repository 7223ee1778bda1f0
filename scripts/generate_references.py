"""Generates the command-line, configuration and HTTP reference pages from the code.

python -m scripts.generate_references
"""

import inspect
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer.main

from service.cli.main import create_app
from service.settings import Settings
from tests.support.servers import ROOT, Sandbox

type Schema = dict[str, Any]

REFERENCE_DIRECTORY = ROOT / "docs/reference"
_NOTICE = "<!-- `make docs` generates this page from the code. Do not edit it. -->"
_ESCAPES = {"[": r"\[", "<": "&lt;"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def render_pages(openapi: Schema) -> dict[str, str]:
    """Return the Markdown of each generated page by file name, given the OpenAPI document."""
    pages = {
        "cli.md": _render_cli(),
        "configuration.md": _render_configuration(),
        "http-api.md": _render_http_api(openapi),
    }
    return {
        name: "\n\n".join(filter(None, [*blocks, _NOTICE])) + "\n" for name, blocks in pages.items()
    }


def _render_cli() -> Iterator[str]:
    yield "# Command line"
    yield (
        "Each command also prints this information with `--help`. In a checkout that is not "
        "installed, `python -m service.cli` is equivalent to `echosweep`."
    )
    for name, command in _list_commands("echosweep", typer.main.get_command(create_app())):
        yield f"## {name}"
        yield _escape_text(inspect.cleandoc(command.help or "").replace("\b", ""))
        context = command.context_class(command)
        records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        rows = [[f"`{usage.replace('|', ', ')}`", description] for usage, description in records]
        yield _render_table(["Parameter", "Description"], rows)


def _list_commands(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
        return
    for subcommand_name, subcommand in command.commands.items():
        yield from _list_commands(f"{name} {subcommand_name}", subcommand)


def _render_configuration() -> Iterator[str]:
    yield "# Configuration"
    yield (
        "`echosweep serve` and `echosweep worker` read these environment variables. A "
        "[command-line flag](cli.md#echosweep-serve) of the same name takes precedence. Pass "
        "secrets as variables, because flags are visible in the process list. Sizes are in bytes. "
        "[Deployment](../operations/deployment.md#limits) explains how to select the limits."
    )
    rows = [
        [f"`ECHOSWEEP_{name.upper()}`", *_describe_property(schema)]
        for name, schema in Settings.model_json_schema()["properties"].items()
    ]
    yield _render_table(["Variable", "Type", "Default", "Description"], rows)


def _render_http_api(openapi: Schema) -> Iterator[str]:
    yield "# HTTP API"
    yield (
        "A running server provides this reference at `/openapi.json`, and an interactive version "
        "at `/docs`. The [HTTP guide](../guides/http-api.md) has examples, and "
        "[Error codes](error-codes.md) lists the errors."
    )
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            yield f"## {method.upper()} {path}"
            yield from _render_operation(operation)
    yield "## Schemas"
    for name, schema in sorted(openapi["components"]["schemas"].items()):
        yield f"### {name}"
        yield _escape_text(schema.get("description", ""))
        rows = [
            [f"`{key}`", *_describe_property(value)]
            for key, value in schema.get("properties", {}).items()
        ]
        yield _render_table(["Field", "Type", "Default", "Description"], rows)


def _render_operation(operation: Schema) -> Iterator[str]:
    yield _escape_text(operation.get("description") or operation["summary"])
    parameter_rows = [
        [
            f"`{parameter['name']}`",
            parameter["in"],
            *_describe_property(parameter["schema"] | parameter),
        ]
        for parameter in operation.get("parameters", [])
    ]
    yield _render_table(["Parameter", "In", "Type", "Default", "Description"], parameter_rows)
    if body := operation.get("requestBody"):
        yield f"The request body is {_format_content(body['content'])}."
    response_rows = [
        [status, _format_content(response.get("content", {})), response["description"]]
        for status, response in sorted(operation["responses"].items())
    ]
    yield _render_table(["Status", "Content", "Description"], response_rows)


def _format_content(content: Schema) -> str:
    return " or ".join(
        f"`{media_type}`"
        + (f" ({_format_type(entry['schema'])})" if "$ref" in entry.get("schema", {}) else "")
        for media_type, entry in content.items()
    )


def _describe_property(schema: Schema) -> list[str]:
    """Return the type, default and description cells of a JSON Schema property."""
    return [
        _format_type(schema),
        _format_default(schema.get("default")),
        schema.get("description", ""),
    ]


def _format_type(schema: Schema) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return " or ".join(map(_format_type, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if schema.get("items"):
        return f"array of {_format_type(schema['items'])}"
    bounds = [f"{symbol} {schema[key]:.15g}" for key, symbol in _BOUNDS.items() if key in schema]
    return f"{schema.get('type', 'any')} {', '.join(bounds)}".strip()


def _format_default(value: object) -> str:
    if value is None or value == "":
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _escape_text(text: str) -> str:
    """Escape the brackets outside code spans that Markdown would parse as a link or a tag."""
    return re.sub(
        r"(`[^`]*`)|\[(?![^]]*\]\()|<", lambda match: match[1] or _ESCAPES[match[0]], text
    )


def _render_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table, or an empty string if `rows` is empty."""
    lines = [
        " | ".join(" ".join(_escape_text(cell).split()).replace("|", r"\|") for cell in row)
        for row in [header, ["---"] * len(header), *rows]
    ]
    return "\n".join(f"| {line} |" for line in lines) if rows else ""


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, Sandbox(Path(directory)) as sandbox:
        response = sandbox.start_server(engine="torch").http.get("/openapi.json")
    for name, text in render_pages(response.raise_for_status().json()).items():
        (REFERENCE_DIRECTORY / name).write_text(text)


if __name__ == "__main__":
    main()
