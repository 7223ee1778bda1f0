"""Checks of the point count that a header declares against the size of the file."""

from models.errors import InputError


def check_declared_size(declared_count: int, required_bytes: int, available_bytes: int) -> None:
    """Reject a file too short for `declared_count` points, before memory is allocated for them."""
    if required_bytes > available_bytes:
        raise InputError(
            f"the header declares {declared_count:,} points, which require at least "
            f"{required_bytes:,} bytes, but only {max(available_bytes, 0):,} follow it: the file "
            "is truncated or corrupt"
        )


def check_trailing_bytes(declared_count: int, record_size: int, trailing_bytes: bytes) -> list[str]:
    """Accept padding after the last point, reject further records, and warn about other data."""
    if len(trailing_bytes.rstrip(b"\0\r\n")) < record_size:
        return []
    byte_count = len(trailing_bytes)
    if declared_count and byte_count % record_size:
        return [f"{byte_count:,} bytes after the header's {declared_count:,} points were ignored"]
    raise InputError(
        f"the header declares {declared_count:,} points, and {byte_count:,} more bytes follow "
        "them: the program that wrote the file did not finish, or appended to it. Correct the count"
    )
