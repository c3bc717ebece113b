"""The exchange of headers in which ranks compare calls and share failures, before data moves."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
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
from lightning_gather._tree import count_bytes, fuse, wrap_bytes

_CPU = torch.device("cpu")
_sequence_numbers = itertools.count()


class Handshake(NamedTuple):
    metadata: tuple[bytes, ...]  # by rank
    payloads: list[memoryview]  # by rank, the payload's bytes if they rode in the header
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
    message = b"\0".join((call.encode(errors="replace"), failure_type.encode(), metadata))
    messages, payloads, sequence_number = _exchange_headers(comm, call, message, payload)
    calls, failure_types, by_rank = zip(
        *(message.split(b"\0", 2) for message in messages), strict=True
    )
    if failure is not None and len(set(messages)) == 1:
        raise failure
    if any(failure_types):
        raise _peer_failure(comm, calls, failure_types, by_rank) from failure
    if len(set(calls)) > 1:
        raise _different_calls(comm, tuple(map(bytes.decode, calls)))
    return Handshake(by_rank, payloads, sequence_number)


def short_name(call: str) -> str:
    return call.partition("(")[0]


def _exchange_headers(
    comm: Topology, call: str, message: bytes, payload: Sequence[Tensor]
) -> tuple[list[bytes], list[memoryview], int]:
    size = _headers.header_bytes(comm.size)
    rides = 0 < count_bytes(payload) <= _headers.room_for_payload(message, size)
    riding = fuse(payload, _CPU).numpy().tobytes() if rides else b""
    own = _headers.encode_header(next(_sequence_numbers), message, riding, size)
    with communicating(comm, short_name(call)):
        received = memoryview(gather_headers(comm.header_channel, own))
    try:
        headers = [
            _headers.decode_header(received[at : at + size]) for at in range(0, len(received), size)
        ]
        bodies = _complete_bodies(comm, call, message, headers)
        opened = [header.split(body) for header, body in zip(headers, bodies, strict=True)]
    except ValueError as error:
        raise GatherMismatchError(
            f"{short_name(call)}: a rank's header cannot be read: {error}. That rank is in a "
            "collective of another library, or runs another release of lightning_gather."
        ) from None
    return (
        [message for message, _ in opened],
        [payload for _, payload in opened],
        headers[0].sequence_number,
    )


def _complete_bodies(
    comm: Topology, call: str, message: bytes, headers: list[_headers.Header]
) -> list[memoryview]:
    """Fetch the messages that were too long for their headers."""
    bodies = [header.body for header in headers]
    late: list[list[Tensor]] = [[] for _ in headers]
    for rank, header in enumerate(headers):
        if header.body is None:
            body = bytearray(header.message_bytes)
            bodies[rank], late[rank] = memoryview(body), [wrap_bytes(body)]
    if any(late):
        own = [wrap_bytes(bytearray(message))] if late[comm.rank] else []
        with communicating(comm, short_name(call)):
            exchange_blocks(comm.header_channel, own, late)
    return [body for body in bodies if body is not None]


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
