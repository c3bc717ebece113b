"""The bytes of the fixed-size header that begins every call.

A frame is a prefix, then the body, then zeros. The body is a note (the call's name and what the
rank has to say), followed by the rank's payload if that fits too. A note that is too long for the
frame is left out, and follows in an exchange of its own.
"""

import struct
import zlib
from typing import NamedTuple

_MAGIC = b"LGH1"
_FIELDS = struct.Struct("<4sQQQI")  # magic, ticket, note bytes, payload bytes, CRC of the body
_CHECKSUM = struct.Struct("<I")
_PREFIX_BYTES = _FIELDS.size + _CHECKSUM.size


class Frame(NamedTuple):
    ticket: int  # numbers the sender's calls
    note_bytes: int
    payload_bytes: int
    body_checksum: int
    body: memoryview | None  # None while the note has yet to arrive

    def split(self, body: memoryview) -> tuple[bytes, memoryview]:
        """The note and the payload, once they are known to be whole."""
        if zlib.crc32(body) != self.body_checksum:
            raise ValueError("its body is damaged")
        return bytes(body[: self.note_bytes]), body[self.note_bytes :]


def frame_bytes(world_size: int) -> int:
    """Every rank receives every frame, so frames shrink as the world grows.

    The smallest still holds the schema of any loss.
    """
    return min(8192, max(1024, 2**18 // world_size // 16 * 16))


def room_for_payload(note: bytes, size: int) -> int:
    return size - _PREFIX_BYTES - len(note)


def encode_frame(ticket: int, note: bytes, payload: bytes, size: int) -> bytearray:
    """The caller passes a payload only if there is room for it."""
    body = note + payload
    fields = _FIELDS.pack(_MAGIC, ticket, len(note), len(payload), zlib.crc32(body))
    head = fields + _CHECKSUM.pack(zlib.crc32(fields))
    if room_for_payload(note, size) >= 0:
        head += body
    return bytearray(head.ljust(size, b"\0"))


def decode_frame(frame: memoryview) -> Frame:
    """Raise ``ValueError`` for damaged bytes, before any size in them is believed."""
    if len(frame) < _PREFIX_BYTES or frame[:4] != _MAGIC:
        raise ValueError("it does not begin as a header of this release does")
    if zlib.crc32(frame[: _FIELDS.size]) != _CHECKSUM.unpack_from(frame, _FIELDS.size)[0]:
        raise ValueError("its sizes are damaged")
    _, ticket, note_bytes, payload_bytes, checksum = _FIELDS.unpack_from(frame)
    end = _PREFIX_BYTES + note_bytes + payload_bytes
    body = frame[_PREFIX_BYTES:end] if end <= len(frame) else None
    return Frame(ticket, note_bytes, payload_bytes, checksum, body)
