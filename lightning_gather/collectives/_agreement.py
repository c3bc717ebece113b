"""Agree first: the exchange in which ranks compare calls and share failures, before data moves."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gather.collectives import _frames
from lightning_gather.collectives._bytes import count_bytes, fuse, wrap_bytes
from lightning_gather.collectives._errors import (
    PEER_ERRORS,
    GatherMismatchError,
    contrast,
    describe_failure,
    name_sources,
    shorten,
)
from lightning_gather.collectives._routing import Channel, Route
from lightning_gather.collectives._transport import communicating, exchange_blocks, gather_frames

_CPU = torch.device("cpu")
_tickets = itertools.count()


class Agreement(NamedTuple):
    statements: tuple[bytes, ...]  # by rank
    payloads: list[memoryview]  # by rank, the payload's bytes if they rode in the header
    ticket: int  # identifies this call, alike on every rank


def agree(
    route: Route,
    call: str,
    statement: bytes = b"",
    payload: Sequence[Tensor] = (),
    failure: Exception | None = None,
) -> Agreement:
    """Hand every rank each rank's ``statement``, and its ``payload`` if that is small.

    Every rank must call this. All of them raise if their ``call`` differs or any has a
    ``failure``. ``call`` is a name, with the options that must agree in brackets.
    """
    if route.size == 1:
        if failure is not None:
            raise failure
        return Agreement((statement,), [memoryview(b"")], 0)
    failure_type = ""
    if failure is not None:
        failure_type, text = describe_failure(failure)
        statement, payload = text.encode(errors="replace"), ()
    note = b"\0".join((call.encode(errors="replace"), failure_type.encode(), statement))
    notes, payloads, ticket = _exchange_headers(route.header_channel, call, note, payload)
    calls, failure_types, statements = zip(*(note.split(b"\0", 2) for note in notes), strict=True)
    if failure is not None and len(set(notes)) == 1:
        raise failure
    if any(failure_types):
        raise _peer_failure(route, calls, failure_types, statements) from failure
    if len(set(calls)) > 1:
        who = contrast(zip(route.ranks, map(bytes.decode, calls), strict=True))
        raise GatherMismatchError(
            f"The ranks are in different calls: {who}. Every rank must make the same collective "
            "calls in the same order."
        )
    return Agreement(statements, payloads, ticket)


def short_name(call: str) -> str:
    return call.partition("(")[0]


def _exchange_headers(
    channel: Channel, call: str, note: bytes, payload: Sequence[Tensor]
) -> tuple[list[bytes], list[memoryview], int]:
    size = _frames.frame_bytes(len(channel.ranks))
    rides = 0 < count_bytes(payload) <= _frames.room_for_payload(note, size)
    riding = fuse(payload, _CPU).numpy().tobytes() if rides else b""
    own = _frames.encode_frame(next(_tickets), note, riding, size)
    with communicating(short_name(call)):
        received = memoryview(gather_frames(channel, own))
    try:
        frames = [
            _frames.decode_frame(received[at : at + size]) for at in range(0, len(received), size)
        ]
        bodies = _complete_bodies(channel, call, note, frames)
        opened = [frame.split(body) for frame, body in zip(frames, bodies, strict=True)]
    except ValueError as error:
        raise GatherMismatchError(
            f"{short_name(call)}: a rank's header cannot be read: {error}. That rank is in a "
            "collective of another library, or runs another release of lightning_gather."
        ) from None
    return [note for note, _ in opened], [payload for _, payload in opened], frames[0].ticket


def _complete_bodies(
    channel: Channel, call: str, note: bytes, frames: list[_frames.Frame]
) -> list[memoryview]:
    """Fetch the notes that were too long for their frames."""
    bodies = [frame.body for frame in frames]
    late: list[list[Tensor]] = [[] for _ in frames]
    for rank, frame in enumerate(frames):
        if frame.body is None:
            body = bytearray(frame.note_bytes)
            bodies[rank], late[rank] = memoryview(body), [wrap_bytes(body)]
    if any(late):
        own = [wrap_bytes(bytearray(note))] if late[channel.rank] else []
        with communicating(short_name(call)):
            exchange_blocks(channel, own, late)
    return [body for body in bodies if body is not None]


def _peer_failure(
    route: Route, calls: Sequence[bytes], types: Sequence[bytes], texts: Sequence[bytes]
) -> GatherMismatchError:
    failed: dict[tuple[str, str], list[int]] = {}
    for rank, call, failure_type, text in zip(route.ranks, calls, types, texts, strict=True):
        if failure_type:
            failed.setdefault((short_name(call.decode()), text.decode()), []).append(rank)
    reports = [
        f"{call} failed on {name_sources(ranks)}: {text}" for (call, text), ranks in failed.items()
    ]
    first_type = next(filter(None, types)).decode()
    return PEER_ERRORS.get(first_type, GatherMismatchError)("\n".join(shorten(reports)))
