"""Access to the topics and deserialised messages of each bag container."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

from mcap.reader import NonSeekingReader, SeekingReader
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_idl, get_types_from_msg, get_typestore

from models.clouds.io.bags.messages import LIVOX_PACKAGES, Record
from models.errors import InputError

# ROS 2 bags before Iron contain no message definitions, and Livox's are not part of ROS.
_LIVOX_DEFINITIONS = {
    "CustomPoint": "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\n"
    "uint8 reflectivity\nuint8 tag\nuint8 line",
    "CustomMsg": "std_msgs/Header header\nuint64 timebase\nuint32 point_num\nuint8 lidar_id\n"
    "uint8[3] rsvd\nCustomPoint[] points",
}


class Topic(NamedTuple):
    message_type: str  # ROS types have the form "package/msg/Name".
    message_count: int


class RosbagStorage:
    """A ROS 1 bag, a ROS 2 bag directory or a ROS 2 `.db3` file."""

    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        reader = AnyReader([path], default_typestore=_make_default_typestore())
        self._reader = exit_stack.enter_context(reader)
        self.topics = {
            name: Topic(topic.msgtype or "", topic.msgcount)
            for name, topic in reader.topics.items()
        }

    def iter_records(self, topics: Collection[str]) -> Iterator[Record]:
        connections = [c for c in self._reader.connections if c.topic in topics]
        # rosbags treats an empty filter as all connections.
        for connection, time_ns, payload in (
            self._reader.messages(connections) if connections else ()
        ):
            message = self._reader.deserialize(payload, connection.msgtype)
            yield Record(connection.topic, time_ns, message)


class McapStorage:
    """An MCAP file of any profile, with ROS 1, CDR, Protobuf or JSON messages."""

    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        self._path = path
        self._decoders: dict[int, Callable[[bytes], Any]] = {}  # By channel id.
        stream = exit_stack.enter_context(path.open("rb"))
        summary = SeekingReader(stream).get_summary()
        self._is_indexed = bool(summary and summary.chunk_indexes and summary.statistics)
        counts: Counter[tuple[str, str]] = Counter()
        if summary and summary.statistics and self._is_indexed:
            for channel_id, count in summary.statistics.channel_message_counts.items():
                channel = summary.channels[channel_id]
                schema = summary.schemas.get(channel.schema_id)
                counts[channel.topic, _get_type_name(schema)] += count
        else:
            stream.seek(0)
            for schema, channel, _ in self._iter_payloads(stream, None):
                counts[channel.topic, _get_type_name(schema)] += 1
        self.topics = {name: Topic(type_name, count) for (name, type_name), count in counts.items()}

    def iter_records(self, topics: Collection[str]) -> Iterator[Record]:
        if not topics:
            return
        with self._path.open("rb") as stream:  # Each iterator needs its own file position.
            for schema, channel, message in self._iter_payloads(stream, topics):
                if channel.id not in self._decoders:
                    self._decoders[channel.id] = _make_decoder(schema, channel)
                decoded = self._decoders[channel.id](message.data)
                yield Record(channel.topic, message.log_time, decoded)

    def _iter_payloads(self, stream: BinaryIO, topics: Collection[str] | None) -> Iterator[Any]:
        if self._is_indexed:
            return SeekingReader(stream).iter_messages(topics)
        # Sorting by time would load the entire file into memory.
        return NonSeekingReader(stream).iter_messages(topics, log_time_order=False)


def _make_default_typestore() -> Any:
    typestore = get_typestore(Stores.ROS2_HUMBLE)
    for package in LIVOX_PACKAGES:
        for name, definition in _LIVOX_DEFINITIONS.items():
            typestore.register(get_types_from_msg(definition, f"{package}/msg/{name}"))
    return typestore


def _get_type_name(schema: Any) -> str:
    """Return the name of `schema`, with "/msg/" inserted into a ROS 1 name."""
    name: str = schema.name if schema else ""
    return name.replace("/", "/msg/") if name.count("/") == 1 else name


def _make_decoder(schema: Any, channel: Any) -> Callable[[bytes], Any]:
    encoding, type_name = channel.message_encoding, _get_type_name(schema)
    if encoding == "json":
        return partial(json.loads, object_hook=lambda entries: SimpleNamespace(**entries))
    if encoding == "protobuf":
        from mcap_protobuf.decoder import DecoderFactory

        if decoder := DecoderFactory().decoder_for(encoding, schema):
            return decoder
    if encoding in ("ros1", "cdr"):
        typestore = _parse_ros_schema(schema, type_name)
        deserialise = typestore.deserialize_cdr if encoding == "cdr" else typestore.deserialize_ros1
        return partial(deserialise, typename=type_name)
    raise InputError(
        f"the topic {channel.topic!a:.60} has the unsupported encoding {encoding!a:.20}: record "
        "it as ros1, cdr, protobuf or json"
    )


def _parse_ros_schema(schema: Any, type_name: str) -> Any:
    """Return a rosbags type store with the definitions in `schema`."""
    if not (definition := bytes(schema.data).decode()).strip():
        return _make_default_typestore()
    types: dict[str, Any] = {}
    if schema.encoding == "ros2idl":
        for section in filter(None, definition.split("=" * 80 + "\n")):
            has_title = section.startswith("IDL: ")
            types |= get_types_from_idl(section.partition("\n")[2] if has_title else section)
    else:
        types = get_types_from_msg(definition, type_name)
    typestore = get_typestore(Stores.EMPTY)
    typestore.register(types)
    return typestore
