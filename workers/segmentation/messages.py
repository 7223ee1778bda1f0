"""Wire format of a segmentation reply: one line of JSON, followed by the result body."""

import json
from typing import Any

from models.errors import EchosweepError, EngineError, InputError, LimitError, ModelError
from models.segmentation.results import SegmentationResult
from workers.broker.queue import MESSAGE_VERSION
from workers.errors import DeadlineError, NotFoundError, UnavailableError

type SegmentationOutcome = SegmentationResult | EchosweepError

UPGRADE_IN_PROGRESS = "the API and the worker run different releases: retry after the upgrade"

# The keys are part of the wire format. A subclass must precede its base class.
ERROR_TYPES: dict[str, type[EchosweepError]] = {
    "LimitError": LimitError,
    "InputError": InputError,
    "ModelError": ModelError,
    "EngineError": EngineError,
    "NotFoundError": NotFoundError,
    "UnavailableError": UnavailableError,
    "DeadlineError": DeadlineError,
    "EchosweepError": EchosweepError,
}
# Maps each wire key to a field of `SegmentationResult`. Adding a key requires a new message
# version, because the first release of the API fails on a key that it does not know.
_RESULT_FIELDS = {
    "media_type": "media_type",
    "model": "model",
    "digest": "digest",
    "points": "point_count",
    "warnings": "warnings",
    "seconds": "stage_seconds",
}


def encode_reply(request_key: str, outcome: SegmentationOutcome) -> bytes:
    """Serialise the result or error of the request identified by `request_key`."""
    header: dict[str, Any] = {"version": MESSAGE_VERSION, "key": request_key}
    if isinstance(outcome, SegmentationResult):
        header["labelling"] = {key: getattr(outcome, name) for key, name in _RESULT_FIELDS.items()}
        if outcome.frame:  # Every release ignores unknown top-level keys.
            header["frame"] = outcome.frame
        body = outcome.body
    else:
        header["error"] = next(
            name for name, error_type in ERROR_TYPES.items() if isinstance(outcome, error_type)
        )
        header["detail"], body = str(outcome), b""
    return b"\n".join([json.dumps(header).encode(), body])


def decode_reply(data: bytes) -> tuple[str, SegmentationOutcome]:
    """Return the request key and outcome. An unknown error name yields `EchosweepError`."""
    header_line, _, body = data.partition(b"\n")
    header = json.loads(header_line)
    if header["version"] > MESSAGE_VERSION:
        return header["key"], UnavailableError(UPGRADE_IN_PROGRESS)
    if "error" in header:
        return header["key"], ERROR_TYPES.get(header["error"], EchosweepError)(header["detail"])
    fields = {name: header["labelling"][key] for key, name in _RESULT_FIELDS.items()}
    return header["key"], SegmentationResult(
        **fields, body=body, input_metadata=header.get("frame", {})
    )
