"""Structured logging: one line per event, with the id of the request that caused it."""

import json
import logging
import traceback
from collections.abc import Iterable
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_logger = logging.getLogger("echosweep")
# Redacting a shorter secret would mask parts of ordinary words, which would reveal the secret.
_MIN_REDACTED_LENGTH = 6


def log_event(event: str, level: int = logging.INFO, /, **fields: Any) -> None:
    _logger.log(level, event, extra={"fields": fields})


def log_warning(event: str, /, **fields: Any) -> None:
    log_event(event, logging.WARNING, **fields)


def log_exception(event: str, /) -> None:
    """Log an error with the traceback of the exception that is being handled."""
    log_event(event, logging.ERROR, traceback=traceback.format_exc())


class RedactingFormatter(logging.Formatter):
    """Formats records as JSON or text and redacts secrets, including in library records."""

    def __init__(self, as_json: bool, secrets: Iterable[str]) -> None:
        super().__init__()
        self.as_json = as_json
        redactable = {secret for secret in secrets if len(secret) >= _MIN_REDACTED_LENGTH}
        self.secrets = sorted(redactable, key=len, reverse=True)

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC)
        fields = {
            "time": timestamp.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            "request_id": request_id.get(),
            **getattr(record, "fields", {"logger": record.name}),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        fields = {
            key: self._redact_secrets(value) for key, value in fields.items() if value is not None
        }
        if self.as_json:
            return json.dumps(fields)
        del fields["time"]
        traceback_text = fields.pop("traceback", "")
        prefix = f"{timestamp.astimezone():%H:%M:%S} {fields.pop('level'):7} {fields.pop('event')}"
        line = " ".join([prefix, *(f"{key}={value!r}" for key, value in fields.items())])
        return f"{line}\n{traceback_text}".rstrip()

    def _redact_secrets(self, value: object) -> object:
        if isinstance(value, BaseException):
            value = str(value) or type(value).__name__
        if isinstance(value, str):
            for secret in self.secrets:
                value = value.replace(secret, "***")
        return value


def configure_logging(level: str, as_json: bool, secrets: Iterable[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter(as_json, secrets))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    _logger.setLevel(level.upper())
