"""The wire format of segmentation replies. The literals are version 1 and must not be edited."""

import asyncio
import json
import secrets

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import EchosweepError, EngineError, InputError, LimitError, ModelError
from models.segmentation.options import SegmentOptions
from workers.broker.admission import Slot
from workers.broker.queue import Queue
from workers.errors import DeadlineError, NotFoundError, UnavailableError, WriteRejectedError
from workers.model_registry import ModelRegistry
from workers.segmentation.dispatcher import Dispatcher
from workers.segmentation.messages import decode_reply, encode_reply

RESULT_HEADER = (
    b'{"version": 1, "key": "k", "labelling": {"media_type": "text/csv", "model": "starter", '
    b'"digest": "98f7", "points": 2, "warnings": ["w"], "seconds": {"read": 0.5}}}\n'
)


def encode_error(name, key="k", version=1):
    header = {"version": version, "key": key, "error": name, "detail": "cause"}
    return json.dumps(header).encode() + b"\n"


@given(body=st.binary() | st.just(b"line\nline\n"))
def test_version_1_result_round_trips(body):
    key, result = decode_reply(RESULT_HEADER + body)
    assert (result.point_count, result.stage_seconds, result.body) == (2, {"read": 0.5}, body)
    assert encode_reply(key, result) == RESULT_HEADER + body


@pytest.mark.parametrize(
    ("name", "error_type"),
    [
        ("LimitError", LimitError),
        ("InputError", InputError),
        ("ModelError", ModelError),
        ("EngineError", EngineError),
        ("NotFoundError", NotFoundError),
        ("UnavailableError", UnavailableError),
        ("DeadlineError", DeadlineError),
        ("EchosweepError", EchosweepError),
    ],
)
def test_version_1_error_round_trips(name, error_type):
    assert encode_reply("k", error_type("cause")) == encode_error(name)
    _, error = decode_reply(encode_error(name))
    assert (type(error), str(error)) == (error_type, "cause")


def test_unlisted_subclass_is_encoded_as_its_base_class():
    assert encode_reply("k", WriteRejectedError("cause")) == encode_error("UnavailableError")


def test_newer_reply_version_is_retryable():
    assert type(decode_reply(encode_error("InputError", version=2))[1]) is UnavailableError


def test_dispatcher_keeps_listening_after_unknown_error_name():
    error_names = ["FutureError", "LimitError"]

    async def run_scenario():
        stop_event, model = asyncio.Event(), await ModelRegistry(None).get_model(None)
        async with (
            Queue(f"memory://{secrets.token_hex(4)}", "segment") as queue,
            asyncio.TaskGroup() as tasks,
        ):

            async def reply_with_error(message):
                async with queue.borrow_client() as redis:
                    reply = encode_error(error_names.pop(0), message["key"])
                    await redis.rpush(message["reply_to"], reply)

            dispatcher = Dispatcher(queue, 10)
            listener = tasks.create_task(dispatcher.receive_replies())
            tasks.create_task(
                queue.consume_messages(
                    reply_with_error, concurrency=1, lease_s=60, stop_event=stop_event
                )
            )
            for expected_type in (EchosweepError, LimitError):
                with pytest.raises(EchosweepError, match="cause") as caught:
                    await dispatcher.segment_cloud(
                        Slot("tenant"), b"", None, SegmentOptions(), model, 60
                    )
                assert caught.type is expected_type
            stop_event.set()
            listener.cancel()

    asyncio.run(run_scenario())
