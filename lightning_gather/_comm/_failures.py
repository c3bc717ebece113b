"""Failures in the middle of an exchange, which the ranks cannot share in a handshake."""

import weakref
from typing import Any

import torch

from lightning_gather._comm._channels import Topology
from lightning_gather._comm._watching import reported, watches

# By group, why this rank left an exchange that its peers may still be waiting in.
_abandoned: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class peers_waiting:
    """Around work that the peers rely on this rank to finish, with no way to tell them otherwise.

    After a failure here the ranks are out of step for good, so any later call is refused.
    """

    def __init__(self, comm: Topology, call: str) -> None:
        self._comm, self._call = comm, call

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and self._comm.size > 1:
            group = self._comm.header_channel.group
            _abandoned.setdefault(group, f"{self._call} ({type(error).__name__}: {error})")


class communicating(peers_waiting):
    """Around an exchange: name the call in a failure of the backend."""

    _report: reported | None = None

    def __enter__(self) -> None:
        if _abandoned and self._comm.size > 1 and self._comm.header_channel.group in _abandoned:
            cause = _abandoned[self._comm.header_channel.group]
            raise RuntimeError(
                f"{self._call}: this rank failed halfway through {cause}, so it is out of step "
                "with the others, and their process group cannot be used again."
            )
        if watches and self._comm.size > 1:
            self._report = reported()
            self._report.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._report is not None:
            self._report.__exit__()
        if error is None:
            return
        super().__exit__(kind, error, traceback)
        if isinstance(error, RuntimeError) and not isinstance(error, torch.OutOfMemoryError):
            raise RuntimeError(
                f"{self._call}: the exchange with the other ranks failed. A rank has died, or did "
                f"not make this call within the group's timeout. The backend said: {error}"
            ) from error
