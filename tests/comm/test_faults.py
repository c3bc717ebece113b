"""Ranks that die, stay away or send damaged headers."""

import contextlib
import os
import random
import signal
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_gather import GatherMismatchError, all_gather, gather
from lightning_gather._comm import _gather, _headers
from tests.checks import error_of, recorded_calls, the_same_error


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def gather_beside_a_dying_rank(moment):
    own, dies = torch.ones(100_000, requires_grad=True), dist.get_rank() == 1
    dist.barrier()
    if dies and moment == "header":
        die()
    if dies and moment == "payload":
        mock.patch.object(_gather, "exchange_blocks", die).start()
    if moment != "backward":
        return error_of(all_gather, own)
    total = all_gather(own).sum()
    dist.barrier()
    return die() if dies else error_of(total.backward)


@pytest.mark.parametrize(
    ("moment", "call"),
    [("header", "all_gather"), ("payload", "all_gather"), ("backward", "all_gather.backward")],
)
def test_a_killed_rank(ranks, moment, call):
    for error in filter(None, ranks.run(gather_beside_a_dying_rank, moment, dying=1)):
        assert isinstance(error, RuntimeError)
        assert str(error).startswith(f"{call}: the exchange with the other ranks failed.")


def gather_beside_an_absent_rank(one_step_ranks):
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=1.5))
    with mock.patch("lightning_gather._comm._pairwise._ONE_STEP_RANKS", one_step_ranks):
        error = error_of(gather, 1, group=group) if dist.get_rank() < 2 else None
    dist.barrier()
    dist.destroy_process_group(group)
    return str(error)


@pytest.mark.parametrize("one_step_ranks", [16, 1], ids=["small world", "large world"])
def test_a_rank_that_never_arrives(ranks, one_step_ranks):
    for message in ranks.run(gather_beside_an_absent_rank, one_step_ranks)[:2]:
        assert message.startswith("gather: the exchange with the other ranks failed.")


def damage(header, used, generator):
    """Change at least one of the first ``used`` bytes."""
    damaged, start = bytearray(header), generator.randrange(used)
    noise = generator.choice([b"\xff" * 8, bytes(8), generator.randbytes(generator.randint(1, 64))])
    damaged[start : start + len(noise)] = noise
    damaged[start] = header[start] ^ generator.randint(1, 255)
    return damaged[: len(header)]


def read(header):
    decoded = _headers.decode_header(memoryview(header))
    assert decoded.message is not None, "the rank would allocate for a message that never comes"
    return decoded.message, decoded.payload


def test_the_decoder_refuses_every_damaged_header():
    generator = random.Random(0)
    for _ in range(5000):
        message = generator.randbytes(generator.randrange(100)).hex().encode()  # a message is text
        payload = generator.randbytes(generator.randrange(200))
        header = _headers.encode_header(generator.getrandbits(40), message, payload, 512)
        assert read(header) == (message, payload)
        used = 512 - _headers.room_for_payload(message, 512) + len(payload)
        for bad in (damage(header, used, generator), generator.randbytes(512), header[:20]):
            with pytest.raises(ValueError, match=r"damaged|does not begin"):
                read(bad)


def gather_with_damaged_headers():
    generator, encode = random.Random(0), _headers.encode_header

    def encode_badly(*args):
        return damage(encode(*args), 100, generator) if dist.get_rank() == 2 else encode(*args)

    with mock.patch.object(_headers, "encode_header", encode_badly):
        errors = [error_of(all_gather, torch.ones(3)) for _ in range(30)]
    assert all_gather(1).tolist() == [1, 1, 1]
    return errors


def test_a_damaged_header_raises_on_all_ranks(ranks):
    for errors in zip(*ranks.run(gather_with_damaged_headers), strict=True):
        assert "header cannot be read" in the_same_error(errors, GatherMismatchError)


@contextlib.contextmanager
def no_memory_on_rank_1():
    failure = mock.patch.object(_gather, "Assembly", side_effect=torch.OutOfMemoryError("no room"))
    with failure if dist.get_rank() == 1 else contextlib.nullcontext():
        yield


def gather_a_large_result_with_no_room():
    with no_memory_on_rank_1():
        error = error_of(all_gather, torch.ones(1).expand(_gather.CONFIRMED_BYTES // 8))
    assert all_gather(1).tolist() == [1, 1, 1]
    return error


def test_all_ranks_raise_if_one_has_no_room_for_a_large_result(ranks):
    message = the_same_error(ranks.run(gather_a_large_result_with_no_room), GatherMismatchError)
    assert message == "all_gather failed on rank 1: OutOfMemoryError: no room"


def call_again_after_a_failed_allocation():
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=1.5))
    with no_memory_on_rank_1():
        first = error_of(all_gather, torch.ones(100_000), group=group)
    with recorded_calls() as calls:
        second = error_of(all_gather, 1, group=group)
    dist.barrier()
    dist.destroy_process_group(group)
    return type(first), str(second), calls


def test_a_rank_that_left_an_exchange_refuses_its_next_call(ranks):
    kind, message, calls = ranks.run(call_again_after_a_failed_allocation)[1]
    assert (kind, calls) == (torch.OutOfMemoryError, [])
    assert "this rank failed halfway through all_gather (OutOfMemoryError: no room)" in message
