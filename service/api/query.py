"""Reads request options from the query string."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import Request

from models.errors import InputError
from workers.errors import InvalidOptionError


def read_query(request: Request) -> dict[str, str]:
    """Return the query parameters, and reject one that is repeated with a different value."""
    query: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if query.setdefault(name, value) != value:
            raise InvalidOptionError(f"option {name[:60]!r} has two values: specify it once")
    return query


@contextmanager
def classify_option_errors() -> Iterator[None]:
    """Re-raise an `InputError` from option parsing as an `InvalidOptionError`."""
    try:
        yield
    except InputError as error:
        raise InvalidOptionError(str(error)) from None
