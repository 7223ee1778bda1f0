import math
from dataclasses import dataclass
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import InputError
from models.validation import (
    convert_field,
    declare_option,
    format_query,
    get_field_parsers,
    make_choice_parser,
    parse_boolean,
    parse_options,
    validate_fields,
)

type Schedule = Literal["linear", "stepped"]


@dataclass(frozen=True)
class Options:
    step_count: int | None = declare_option(None, minimum=1, maximum=2000, parser=int)
    rate: float = declare_option(0.5, minimum=0, parser=float)
    schedule: Schedule = declare_option("linear", parser=make_choice_parser(("linear", "stepped")))
    shuffle: bool = declare_option(False, parser=parse_boolean)
    widths: tuple[int, ...] = (16,)

    def __post_init__(self):
        validate_fields(self)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"step_count": 0}, "step_count must be from 1 to 2,000, not 0"),
        ({"step_count": 2001}, "not 2001"),
        ({"rate": math.nan}, "rate must be from 0 .* not nan"),
        ({"rate": math.inf}, "not inf"),
        ({"schedule": "cosine"}, "schedule must be one of linear, stepped, not 'cosine'"),
    ],
)
def test_invalid_field_error_names_field_and_value(values, message):
    with pytest.raises(InputError, match=message):
        Options(**values)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("rate", "1e-3", 0.001),
        ("rate", 2, 2.0),
        ("step_count", None, None),
        ("widths", [16, 32], (16, 32)),
    ],
)
def test_yaml_value_is_converted_to_field_type(name, value, expected):
    actual = convert_field(Options, name, value)
    assert actual == expected and type(actual) is type(expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rate", True, "a number"),
        ("rate", -1, "from 0"),
        ("step_count", True, "an integer"),
        ("shuffle", "maybe", "true or false"),
        ("schedule", [], "one of linear"),
        ("widths", [], "a list"),
        ("widths", [1.5], "an integer"),
    ],
)
def test_invalid_yaml_value_is_rejected(name, value, message):
    with pytest.raises(InputError, match=f"{name} must be {message}"):
        convert_field(Options, name, value)


@given(
    st.none() | st.integers(1, 2000),
    st.floats(0, 1e9),
    st.sampled_from(["linear", "stepped"]),
    st.booleans(),
)
def test_query_round_trip(step_count, rate, schedule, shuffle):
    options, parsers = Options(step_count, rate, schedule, shuffle), get_field_parsers(Options)
    assert Options(**parse_options(format_query(options, parsers), parsers)) == options
