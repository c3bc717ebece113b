"""The bytes of the fixed-size header that begins every call.

A header is a prefix, then the body, then zeros. The body is a message (the call's name and the
rank's metadata), followed by the rank's payload if that fits too. A message that is a little too
long is compressed. One that still does not fit is left out, and follows in an exchange of its own.
"""

import struct
import zlib
from typing import NamedTuple

_MAGIC = b"LGH1"
_FIELDS = struct.Struct(
    "<4sQQQI"
)  # magic, sequence_number, message bytes, payload bytes, CRC of the body
_CHECKSUM = struct.Struct("<I")
_PREFIX = struct.Struct(_FIELDS.format + "I")
_PREFIX_BYTES = _PREFIX.size
_FOREIGN = "it does not begin as a header of this release does"
_COMPRESSED = b"\xff"  # begins no message, since it is no UTF-8


class Header(NamedTuple):
    sequence_number: int  # numbers the sender's calls
    message: bytes | None  # None while it has yet to arrive
    payload: memoryview
    message_bytes: int
    body_checksum: int

    def completed_by(self, body: bytearray) -> "Header":
        return self._replace(message=_read_message(memoryview(body), len(body), self.body_checksum))


def header_bytes(world_size: int) -> int:
    """Every rank receives every header, so headers shrink as the world grows.

    The smallest still holds the schema of any loss.
    """
    return min(8192, max(1024, 2**18 // world_size // 16 * 16))


def room_for_payload(message: bytes, size: int) -> int:
    return size - _PREFIX_BYTES - len(message)


def compress_to_fit(message: bytes, payload_bytes: int, size: int) -> bytes:
    """Where that may spare an exchange, as for a loss with many options in a large world."""
    wanted = payload_bytes if payload_bytes <= size // 4 else 0
    if size - _PREFIX_BYTES - len(message) >= wanted or len(message) > 2 * size:
        return message
    return _COMPRESSED + zlib.compress(message, 1)


def encode_header(sequence_number: int, message: bytes, payload: bytes, size: int) -> bytearray:
    """The caller passes a payload only if there is room for it."""
    body = message + payload
    fields = _FIELDS.pack(_MAGIC, sequence_number, len(message), len(payload), zlib.crc32(body))
    head = fields + _CHECKSUM.pack(zlib.crc32(fields))
    if len(message) <= size - _PREFIX_BYTES:
        head += body
    header = bytearray(size)
    header[: len(head)] = head
    return header


def decode_header(header: memoryview) -> Header:
    """Raise ``ValueError`` for damaged bytes, and believe no size in them before that."""
    if len(header) < _PREFIX_BYTES:
        raise ValueError(_FOREIGN)
    magic, number, message_bytes, payload_bytes, of_body, of_sizes = _PREFIX.unpack_from(header)
    if magic != _MAGIC:
        raise ValueError(_FOREIGN)
    if zlib.crc32(header[: _FIELDS.size]) != of_sizes:
        raise ValueError("its sizes are damaged")
    if (end := _PREFIX_BYTES + message_bytes + payload_bytes) > len(header):
        return Header(number, None, header[:0], message_bytes, of_body)
    body = header[_PREFIX_BYTES:end]
    message = _read_message(body, message_bytes, of_body)
    return Header(number, message, body[message_bytes:], message_bytes, of_body)


def _read_message(body: memoryview, size: int, checksum: int) -> bytes:
    if zlib.crc32(body) != checksum:
        raise ValueError("its body is damaged")
    message = body[:size].tobytes()
    return zlib.decompress(message[1:]) if message[:1] == _COMPRESSED else message
