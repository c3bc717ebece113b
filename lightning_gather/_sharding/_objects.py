"""Sends whole Python objects between the ranks, by pickle."""

import pickle
from typing import Any

import numpy as np

from lightning_gather._comm import CommContext


def gather_objects(comm: CommContext, call: str, own: Any) -> list[Any]:
    """Each rank's object. Every rank must call this."""
    with comm.preparing(call):
        sent = np.frombuffer(bytearray(pickle.dumps(own)), np.uint8)
    return [pickle.loads(each.data) for each in comm.all_gather(call, sent, concat=False)]


def broadcast_object(comm: CommContext, call: str, own: Any, source: int = 0) -> Any:
    """The object of the rank at the place ``source``. Every rank must call this."""
    return gather_objects(comm, call, own if comm.rank == source else None)[source]
