"""What the host asks of the simulated device: launches, waits and collectives."""

import contextlib
import sys
from typing import NamedTuple

_PACKAGE = "/lightning_gather/"


class Record(NamedTuple):
    kind: str  # "launch", "wait" or "collective"
    what: str
    where: str  # the package's innermost line, or "" if the package made no part of the call
    nbytes: int = 0  # that a launch reads and writes, or that a rank puts into a collective
    operands: tuple = ()  # of a matrix product: the dtype, shape and strides of each matrix
    peers: tuple = ()  # the ranks that NCCL would open a connection to, beyond its ring

    def __repr__(self):
        return f"{self.what} at {self.where}" if self.where else self.what


class Counts:
    """``records`` are in the order of the calls."""

    def __init__(self):
        self.records = []

    @property
    def launches(self):
        return self._of("launch")

    @property
    def waits(self):
        """Each time that the host blocked until the device had finished its queue."""
        return self._of("wait")

    @property
    def collectives(self):
        """Those of the device's backend. A gloo group beside it is not counted."""
        return self._of("collective")

    def _of(self, kind):
        return [record for record in self.records if record.kind == kind]


_open_counts = []  # shared by all threads, since the device has an autograd thread of its own


@contextlib.contextmanager
def counting():
    _open_counts.append(Counts())
    try:
        yield _open_counts[-1]
    finally:
        _open_counts.pop()


def note(kind, what, nbytes=0, **details):
    for counts in _open_counts:
        counts.records.append(Record(kind, what, _innermost_line(), nbytes, **details))


def _innermost_line():
    frame = sys._getframe()
    while frame and _PACKAGE not in frame.f_code.co_filename:
        frame = frame.f_back
    path = frame.f_code.co_filename.rpartition(_PACKAGE)[2] if frame else ""
    return f"{path}:{frame.f_lineno}" if path and not path.startswith("testing/") else ""
