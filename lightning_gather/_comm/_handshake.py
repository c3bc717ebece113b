"""The exchange of headers in which ranks compare calls and share failures, before data moves."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_gather._comm import _headers
from lightning_gather._comm._channels import Topology
from lightning_gather._comm._failures import communicating
from lightning_gather._comm._transport import exchange_blocks, gather_headers
from lightning_gather._errors import (
    PEER_ERRORS,
    GatherMismatchError,
    contrast,
    describe_failure,
    name_sources,
    shorten,
)
from lightning_gather._tree import count_bytes, read_bytes, wrap_bytes

_sequence_numbers = itertools.count()
# Before a call's name: this rank may join another call first, whose ranks then try again.
FREE = "\x01"


class PartnerNeeded(Exception):
    """A rank that is free has met ranks in ``call``, who now wait for its next call."""

    def __init__(self, call: str) -> None:
        self.call = call


class Handshake(NamedTuple):
    metadata: tuple[bytes, ...]  # by rank
    payloads: Sequence[memoryview]  # by rank, the payload's bytes if they rode in the header
    sequence_number: int  # identifies this call, alike on every rank


def exchange_metadata(
    comm: Topology,
    call: str,
    metadata: bytes = b"",
    payload: Sequence[Tensor] = (),
    failure: Exception | None = None,
) -> Handshake:
    """Hand every rank each rank's ``metadata``, and its ``payload`` if that is small.

    Every rank must call this. All of them raise if their ``call`` differs or any has a
    ``failure``. ``call`` is a name, with the options that must agree in brackets.
    """
    if comm.size == 1:
        if failure is not None:
            raise failure
        return Handshake((metadata,), [memoryview(b"")], 0)
    failure_type = ""
    if failure is not None:
        failure_type, text = describe_failure(failure)
        metadata, payload = text.encode(errors="replace"), ()
    opening = b"%b\0%b\0" % (call.encode(errors="replace"), failure_type.encode())
    messages, payloads, sequence_number = _exchange_headers(comm, call, opening + metadata, payload)
    by_rank = tuple([each[len(opening) :] for each in messages if each.startswith(opening)])
    if failure is None and len(by_rank) == len(messages):
        return Handshake(by_rank, payloads, sequence_number)
    if failure is not None and len(set(messages)) == 1:
        raise failure
    calls, failure_types, texts = zip(*(each.split(b"\0", 2) for each in messages), strict=True)
    if any(failure_types):
        raise _peer_failure(comm, calls, failure_types, texts) from failure
    names = tuple(map(bytes.decode, calls))
    busy = {name for name in names if not name.startswith(FREE)}
    if len(busy) != 1 or busy.issuperset(names):
        raise _different_calls(comm, tuple(name.removeprefix(FREE) for name in names))
    if call.startswith(FREE):
        raise PartnerNeeded(*busy)
    return exchange_metadata(comm, call, metadata, payload)


def short_name(call: str) -> str:
    return call.partition("(")[0].removeprefix(FREE)


def _exchange_headers(
    comm: Topology, call: str, message: bytes, payload: Sequence[Tensor]
) -> tuple[Sequence[bytes], Sequence[memoryview], int]:
    size, payload_bytes = _headers.header_bytes(comm.size), count_bytes(payload)
    message = _headers.compress_to_fit(message, payload_bytes, size)
    rides = 0 < payload_bytes <= _headers.room_for_payload(message, size)
    riding = b"".join(map(read_bytes, payload)) if rides else b""
    own = _headers.encode_header(next(_sequence_numbers), message, riding, size)
    with communicating(comm, short_name(call)):
        received = memoryview(gather_headers(comm.header_channel, own))
    starts = range(0, len(received), size)
    try:
        headers = [_headers.decode_header(received[at : at + size]) for at in starts]
        numbers, messages, payloads, _, _ = zip(*headers, strict=True)
        if None in messages:
            return _complete_messages(comm, call, message, headers), payloads, numbers[0]
    except ValueError as error:
        raise GatherMismatchError(
            f"{short_name(call)}: a rank's header cannot be read: {error}. That rank is in a "
            "collective of another library, or runs another release of lightning_gather."
        ) from None
    return messages, payloads, numbers[0]


def _complete_messages(
    comm: Topology, call: str, message: bytes, headers: list[_headers.Header]
) -> list[Any]:
    """Fetch the messages that were too long for their headers."""
    bodies = {at: bytearray(x.message_bytes) for at, x in enumerate(headers) if x.message is None}
    late = [[wrap_bytes(bodies[rank])] if rank in bodies else [] for rank in range(comm.size)]
    own = [wrap_bytes(bytearray(message))] if late[comm.rank] else []
    with communicating(comm, short_name(call)):
        exchange_blocks(comm.header_channel, own, late)
    for rank, body in bodies.items():
        headers[rank] = headers[rank].completed_by(body)
    return [header.message for header in headers]


def _different_calls(comm: Topology, calls: tuple[str, ...]) -> GatherMismatchError:
    error = GatherMismatchError(
        f"The ranks are in different calls: {contrast(zip(comm.ranks, calls, strict=True))}. Every "
        "rank must make the same collective calls in the same order."
    )
    error.calls = calls
    return error


def _peer_failure(
    comm: Topology, calls: Sequence[bytes], types: Sequence[bytes], texts: Sequence[bytes]
) -> GatherMismatchError:
    failed: dict[tuple[str, str], list[int]] = {}
    for rank, call, failure_type, text in zip(comm.ranks, calls, types, texts, strict=True):
        if failure_type:
            failed.setdefault((short_name(call.decode()), text.decode()), []).append(rank)
    reports = [
        f"{call} failed on {name_sources(ranks)}: {text}" for (call, text), ranks in failed.items()
    ]
    first_type = next(filter(None, types)).decode()
    return PEER_ERRORS.get(first_type, GatherMismatchError)("\n".join(shorten(reports)))
