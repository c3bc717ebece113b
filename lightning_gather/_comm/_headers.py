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
_PREFIX_BYTES = _FIELDS.size + _CHECKSUM.size
_COMPRESSED = b"\xff"  # begins no message, since it is no UTF-8


class Header(NamedTuple):
    sequence_number: int  # numbers the sender's calls
    message_bytes: int
    payload_bytes: int
    body_checksum: int
    body: memoryview | None  # None while the message has yet to arrive

    def split(self) -> tuple[bytes, memoryview]:
        """The message and the payload, once they are known to be whole."""
        body = self.body
        if body is None or zlib.crc32(body) != self.body_checksum:
            raise ValueError("its body is damaged")
        message = bytes(body[: self.message_bytes])
        if message.startswith(_COMPRESSED):
            message = zlib.decompress(message[1:])
        return message, body[self.message_bytes :]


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
    if room_for_payload(message, size) >= wanted or len(message) > 2 * size:
        return message
    return _COMPRESSED + zlib.compress(message, 1)


def encode_header(sequence_number: int, message: bytes, payload: bytes, size: int) -> bytearray:
    """The caller passes a payload only if there is room for it."""
    body = message + payload
    fields = _FIELDS.pack(_MAGIC, sequence_number, len(message), len(payload), zlib.crc32(body))
    head = fields + _CHECKSUM.pack(zlib.crc32(fields))
    if room_for_payload(message, size) >= 0:
        head += body
    return bytearray(head.ljust(size, b"\0"))


def decode_header(header: memoryview) -> Header:
    """Raise ``ValueError`` for damaged bytes, before any size in them is believed."""
    if len(header) < _PREFIX_BYTES or header[:4] != _MAGIC:
        raise ValueError("it does not begin as a header of this release does")
    if zlib.crc32(header[: _FIELDS.size]) != _CHECKSUM.unpack_from(header, _FIELDS.size)[0]:
        raise ValueError("its sizes are damaged")
    _, sequence_number, message_bytes, payload_bytes, checksum = _FIELDS.unpack_from(header)
    end = _PREFIX_BYTES + message_bytes + payload_bytes
    body = header[_PREFIX_BYTES:end] if end <= len(header) else None
    return Header(sequence_number, message_bytes, payload_bytes, checksum, body)
