"""Frames to bytes and back. It checks nothing that it writes, so a test can write nonsense."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .spec import BY_IDS, BY_NAME, PROPERTIES

METHOD, HEADER, BODY, HEARTBEAT = 1, 2, 3, 8
PROTOCOL_HEADER = b"AMQP\x00\x00\x09\x01"
FRAME_OVERHEAD = 8

_INTEGERS = {"o": ">B", "s": ">H", "l": ">I", "q": ">Q"}
_TABLE_NUMBERS = dict(zip("tbBsuIiLlfdT", "?bBhHiIqqfdQ", strict=True))


@dataclass
class Method:
    """A decoded method, with its content if it has any. Its fields read as attributes."""

    name: str
    channel: int
    fields: dict[str, Any]
    properties: dict[str, Any] = field(default_factory=dict)
    header: bytes = field(default=b"", repr=False)
    body: bytes = field(default=b"", repr=False)

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["fields"][name]
        except KeyError:
            raise AttributeError(f"no field {name} in {self.__dict__.get('name')}") from None


class Raw(bytes):
    """A table value that is already encoded, type byte included."""


def _bytes(text: str | bytes) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text


def short_string(text: str | bytes) -> bytes:
    return bytes([len(_bytes(text))]) + _bytes(text)


def long_string(text: str | bytes) -> bytes:
    return struct.pack(">I", len(_bytes(text))) + _bytes(text)


def table_entries(entries: Mapping[Any, Any]) -> bytes:
    return b"".join(short_string(key) + _table_value(value) for key, value in entries.items())


def _table_value(value: Any) -> bytes:
    match value:
        case Raw():
            return value
        case None:
            return b"V"
        case bool():
            return b"t" + bytes([value])
        case int():
            return b"l" + struct.pack(">q", value)
        case float():
            return b"d" + struct.pack(">d", value)
        case str():
            return b"S" + long_string(value)
        case bytes():
            return b"x" + long_string(value)
        case list():
            return b"A" + long_string(b"".join(map(_table_value, value)))
    return b"F" + long_string(table_entries(value))


def _encode(kind: str, value: Any) -> bytes:
    if kind in _INTEGERS:
        return struct.pack(_INTEGERS[kind], value or 0)
    if kind == "F":
        return long_string(value if isinstance(value, bytes) else table_entries(value or {}))
    return (short_string if kind == "t" else long_string)(value or b"")


def frame(kind: int, channel: int, payload: bytes = b"", end: int = 0xCE) -> bytes:
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + bytes([end])


def method_payload(name: str, /, **fields: Any) -> bytes:
    """Fields left out are zero, false or empty. A table may be given as the bytes of its entries."""
    spec = BY_NAME[name]
    if unknown := fields.keys() - spec.fields.keys():
        raise TypeError(f"{name} has no field {unknown}; it has {list(spec.fields)}")
    payload = bytearray(struct.pack(">HH", *spec.ids))
    bit = 0
    for key, kind in spec.fields.items():
        if kind == "b":
            if bit == 0:
                payload.append(0)
            payload[-1] |= bool(fields.get(key)) << bit
            bit += 1
        else:
            payload += _encode(kind, fields.get(key))
            bit = 0
    return bytes(payload)


def method_frame(channel: int, name: str, /, **fields: Any) -> bytes:
    return frame(METHOD, channel, method_payload(name, **fields))


def header_payload(size: int, /, **properties: Any) -> bytes:
    if unknown := properties.keys() - PROPERTIES.keys():
        raise TypeError(f"no such property: {unknown}")
    flags = sum(0x8000 >> index for index, key in enumerate(PROPERTIES) if key in properties)
    values = b"".join(_encode(kind, properties[key]) for key, kind in PROPERTIES.items() if key in properties)
    return struct.pack(">HHQH", 60, 0, size, flags) + values


def header_frame(channel: int, size: int, /, **properties: Any) -> bytes:
    return frame(HEADER, channel, header_payload(size, **properties))


def body_frames(channel: int, body: bytes, frame_max: int = 131072) -> bytes:
    step = frame_max - FRAME_OVERHEAD
    return b"".join(frame(BODY, channel, body[at : at + step]) for at in range(0, len(body), step))


def content_frames(channel: int, body: bytes, frame_max: int = 131072, /, **properties: Any) -> bytes:
    return header_frame(channel, len(body), **properties) + body_frames(channel, body, frame_max)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def more(self) -> bool:
        return self.at < len(self.data)

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self.data):
            raise ValueError("a field runs past the end of its frame")
        return self.data[self.at - size : self.at]

    def number(self, layout: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def nested(self) -> "_Reader":
        return _Reader(self.take(self.number(">I")))

    def read(self, kind: str) -> Any:
        if kind in _INTEGERS:
            return self.number(_INTEGERS[kind])
        if kind != "F":
            return self.take(self.number(">B" if kind == "t" else ">I")).decode(errors="surrogateescape")
        inner, table = self.nested(), {}
        while inner.more():
            key = inner.read("t")
            table[key] = inner.table_value()
        return table

    def table_value(self) -> Any:
        kind = chr(self.number(">B"))
        if kind in _TABLE_NUMBERS:
            return self.number(">" + _TABLE_NUMBERS[kind])
        match kind:
            case "V":
                return None
            case "D":
                return Raw(b"D" + self.take(5))
            case "S":
                return self.read("T")
            case "x":
                return self.nested().data
            case "F":
                return self.read("F")
            case "A":
                inner, items = self.nested(), []
                while inner.more():
                    items.append(inner.table_value())
                return items
        raise ValueError(f"unknown field type {kind!r}")


def decode_method(channel: int, payload: bytes) -> Method:
    reader = _Reader(payload)
    ids = reader.read("s"), reader.read("s")
    if ids not in BY_IDS:
        raise ValueError(f"unknown method {ids}")
    spec = BY_IDS[ids]
    fields: dict[str, Any] = {}
    bit = bits = 0
    for key, kind in spec.fields.items():
        if kind == "b":
            bits = bits if bit else reader.read("o")
            fields[key] = bool(bits >> bit & 1)
            bit += 1
        else:
            fields[key] = reader.read(kind)
            bit = 0
    if reader.more():
        raise ValueError(f"bytes after the last field of {spec.name}")
    return Method(spec.name, channel, fields)


def body_size(header: bytes) -> int:
    return int.from_bytes(header[4:12], "big")


def decode_properties(header: bytes) -> dict[str, Any]:
    reader = _Reader(header[12:])
    flags = reader.read("s")
    found = {key: reader.read(kind) for index, (key, kind) in enumerate(PROPERTIES.items()) if flags & 0x8000 >> index}
    if reader.more():
        raise ValueError("bytes after the last property")
    return found


def pop_frame(buffer: bytearray) -> tuple[int, int, bytes] | None:
    """Takes the first frame off `buffer`, if it is whole: its type, channel and payload."""
    if len(buffer) < FRAME_OVERHEAD:
        return None
    kind, channel, size = struct.unpack_from(">BHI", buffer)
    if len(buffer) < size + FRAME_OVERHEAD:
        return None
    if buffer[size + 7] != 0xCE:
        raise ValueError("a frame does not end in 0xCE")
    payload = bytes(buffer[7 : 7 + size])
    del buffer[: size + FRAME_OVERHEAD]
    return kind, channel, payload
