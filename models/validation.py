"""Option parsing and validation, driven by dataclass field metadata.

`declare_option` stores a field's help text, range and string parser under the metadata keys
"help", "range" and "parser". This module imports no numerical library.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field, field, fields
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from models.errors import InputError

type OptionParser = Callable[[str], Any]  # Raises ValueError with the fix as its message.
type OptionParsers = dict[str, OptionParser]

# The upper bound of a range that declares none. It rejects infinity and oversized integers.
DEFAULT_MAXIMUM = 2**63
_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", str: "a string", bool: "true or false"}


def declare_option(
    default: Any,
    description: str = "",
    *,
    minimum: float | None = None,
    maximum: float = DEFAULT_MAXIMUM,
    parser: OptionParser | None = None,
) -> Any:
    """Return a dataclass field. The inclusive range applies only if `minimum` is provided."""
    metadata: dict[str, Any] = {"help": description}
    if minimum is not None:
        metadata["range"] = (minimum, maximum)
    if parser is not None:
        metadata["parser"] = parser
    return field(default=default, metadata=metadata)


def validate_fields(options: Any) -> None:
    """Check each field of the dataclass `options` against its range or its `Literal` choices."""
    options_type: type = type(options)
    for option, annotation in _get_field_types(options_type).values():
        _check_field(option, annotation, getattr(options, option.name))


def convert_field(options_type: type, name: str, value: Any) -> Any:
    """Convert a YAML `value` to the type of the field `name` of `options_type`, and check it."""
    option, annotation = _get_field_types(options_type)[name]
    value = _convert_value(name, value, annotation)
    _check_field(option, annotation, value)
    return value


def check_range(name: str, value: float, minimum: float, maximum: float = DEFAULT_MAXIMUM) -> None:
    """Raise `InputError` if `value` is NaN or outside the inclusive range."""
    if not minimum <= value <= maximum:
        upper_bound = "2**63" if maximum == DEFAULT_MAXIMUM else f"{maximum:,}"
        raise InputError(f"{name} must be from {minimum:,} to {upper_bound}, not {value}")


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Raise `InputError` unless `value` is one of `choices`."""
    choices = tuple(choices)
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r:.60}")


def get_field_parsers(options_type: type) -> OptionParsers:
    """Return the parser of each field of the dataclass `options_type` that declares one."""
    return {
        option.name: option.metadata["parser"]
        for option in fields(options_type)
        if "parser" in option.metadata
    }


def parse_options(settings: Mapping[str, Any], parsers: OptionParsers) -> dict[str, Any]:
    """Parse query strings or YAML values. Empty values are omitted, and unknown names rejected."""
    values = {}
    for key, value in settings.items():
        name = str(key).replace("-", "_")
        if name not in parsers:
            raise InputError(f"unknown option {key!r:.60}: the options are {', '.join(parsers)}")
        if value is None or value == "":
            continue
        text = _format_value(value).strip()
        try:
            values[name] = parsers[name](text)
        except ValueError as error:
            raise InputError(f"{name} cannot be {text!r:.80}: {error}") from None
    return values


def format_query(options: object, names: Iterable[str]) -> dict[str, str]:
    """Format the attributes `names` of `options` for `parse_options`, omitting None."""
    values = {name: getattr(options, name) for name in names}
    return {name: _format_value(value) for name, value in values.items() if value is not None}


def make_choice_parser(choices: Collection[str]) -> Callable[[str], str]:
    """Return a case-insensitive parser that accepts only the lower-case `choices`."""

    def parse_choice(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"use one of {', '.join(choices)}")
        return text.lower()

    return parse_choice


def parse_boolean(text: str) -> bool:
    parse_choice = make_choice_parser(("true", "false", "1", "0", "yes", "no"))
    return parse_choice(text) in ("true", "1", "yes")


def parse_floats(text: str, count: int, hint: str) -> tuple[float, ...]:
    """Parse `count` comma-separated finite numbers, or raise `ValueError(hint)`."""
    try:
        numbers = tuple(float(item) for item in text.split(","))
    except ValueError:
        raise ValueError(hint) from None
    if len(numbers) != count or not all(abs(number) < 1e30 for number in numbers):
        raise ValueError(hint)
    return numbers


@cache
def _get_field_types(options_type: type) -> dict[str, tuple[Field[Any], Any]]:
    """Map each field name to the field and its annotation, with `type` aliases resolved."""
    annotations = get_type_hints(options_type)
    resolved = {name: getattr(hint, "__value__", hint) for name, hint in annotations.items()}
    return {option.name: (option, resolved[option.name]) for option in fields(options_type)}


def _check_field(option: Field[Any], annotation: Any, value: Any) -> None:
    if get_origin(annotation) is Literal:
        check_choice(option.name, value, get_args(annotation))
    elif "range" in option.metadata and value is not None:
        check_range(option.name, value, *option.metadata["range"])


def _convert_value(name: str, value: Any, annotation: Any) -> Any:
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        check_choice(name, value, arguments)
        return value
    if get_origin(annotation) is tuple:
        if not isinstance(value, list | tuple) or not value:
            raise InputError(f"{name} must be a list, not {value!r:.60}")
        return tuple(_convert_value(name, item, arguments[0]) for item in value)
    accepted_types = arguments or (annotation,)
    if type(value) in accepted_types:
        return value
    if float in accepted_types:
        try:
            return float(str(value))  # YAML 1.1 parses 1e-3 as a string.
        except ValueError:
            pass
    raise InputError(f"{name} must be {_TYPE_DESCRIPTIONS[accepted_types[0]]}, not {value!r:.60}")


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
