"""A gather in two steps, for a caller that picks what to send once it knows all ranks' sizes."""

import functools
import json
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_gather._comm._channels import Topology
from lightning_gather._comm._failures import communicating
from lightning_gather._comm._gather import CONFIRMED_BYTES, fetch
from lightning_gather._comm._handshake import Handshake, exchange_metadata, short_name
from lightning_gather._comm._planning import CACHED_METADATA_BYTES, GatherOptions, Planned
from lightning_gather._comm._transport import all_gather_flat
from lightning_gather._tree import (
    ALIGNMENT,
    Branch,
    JoinOptions,
    Leaf,
    Naming,
    Plan,
    Schema,
    assemble_flat,
    fuse,
    make_plan,
    pack,
)

_OPTIONS = GatherOptions()
_MOST_DESCRIPTIONS = 256
_descriptions: dict[tuple[object, ...], bytes] = {}


class Offer:
    """All ranks' tensors by name, which their headers have described and compared.

    Making one is a checked call. A rank leaves out the names for which it has no rows. Its
    ``note``, of one length on all ranks, reaches the others in the header.
    """

    def __init__(self, comm: Topology, call: str, own: Mapping[str, Tensor], note: bytes) -> None:
        try:
            description, self._blocks = _describe(own)
        except Exception as error:
            exchange_metadata(comm, call, failure=error)
            raise
        # Not a device's tensors, for which the host would have to wait.
        riding = [block for block in self._blocks if block.is_cpu]
        self._handshake = exchange_metadata(comm, call, note + description, riding)
        self._comm, self._call, end = comm, short_name(call), len(note)
        self.notes = [each[:end] for each in self._handshake.metadata]
        by_rank = tuple([each[end:] for each in self._handshake.metadata])
        is_small = sum(map(len, by_rank)) <= CACHED_METADATA_BYTES
        self._layout = (_read_cached if is_small else _Layout)(self._call, comm.ranks, by_rank)
        self.formats = self._layout.formats  # of each name's joined tensor

    def gather(self, names: tuple[str, ...]) -> dict[str, Tensor]:
        """At least those of ``names`` that some rank has. All ranks must ask for the same."""
        whole, payloads = self._layout.whole, self._handshake.payloads
        if whole.spans is not None and whole.nbytes == sum(map(len, payloads)):
            return assemble_flat(whole, payloads)
        plan, comm = self._layout.plan(names), self._comm
        device = self._layout.device_if_alike
        if device and plan.nbytes < CONFIRMED_BYTES and not comm.channel_for(device).pairwise:
            own = {
                x: block for x, block in zip(self.formats, self._blocks, strict=True) if x in names
            }
            with communicating(comm, self._call):
                return dict(zip(own, _gather_alike(comm, list(own.values())), strict=True))
        # Those of some ranks may have ridden, but with all names.
        handshake = Handshake(self._handshake.metadata, [memoryview(b"")] * len(payloads), 0)
        planned = Planned(plan, self._blocks, handshake, None, False)
        return fetch(comm, self._call, planned, _OPTIONS)


def _gather_alike(comm: Topology, own: list[Tensor]) -> list[Tensor]:
    """Unlike ``fetch``, this takes the host no longer for more ranks."""
    if gap := -sum([x.nbytes for x in own]) % ALIGNMENT:
        own = [*own, own[0].new_empty(gap, dtype=torch.uint8)]
    joined = [x.new_empty(comm.size * x.shape[0], *x.shape[1:]) for x in own]
    rows = all_gather_flat(comm, fuse(own, own[0].device))
    sinks = [x.view(comm.size, -1).view(torch.uint8) for x in joined]
    torch.split_with_sizes_copy(rows, [x.nbytes for x in own], 1, out=sinks)
    return joined[:-1] if gap else joined


class _Layout:
    def __init__(self, call: str, ranks: tuple[int, ...], by_rank: tuple[bytes, ...]) -> None:
        decoded = {text: _decode(text) for text in set(by_rank)}  # most ranks say the same
        self._by_rank = [decoded[text] for text in by_rank]
        leaves = self._by_rank[0][1]
        # If all ranks have the same shapes, none of them empty, on one type of device.
        devices = {leaf.device if all(leaf.shape) else "" for leaf in leaves}
        self.device_if_alike = devices.pop() if len(decoded) == len(devices) == 1 else ""
        self._naming = Naming(call, "", "rank", ranks)
        self._names = tuple(dict.fromkeys(name for own, _ in self._by_rank for name in own))
        self._plans: dict[tuple[str, ...], Plan] = {}
        self.whole = self.plan(self._names)
        self.formats = {
            name: output.leaf for name, output in zip(self._names, self.whole.outputs, strict=True)
        }

    def plan(self, names: tuple[str, ...]) -> Plan:
        if names not in self._plans:
            keys = [name for name in self._names if name in names]
            schemas = [
                Schema(Branch("dict", "", keys, [*map(positions.get, keys)]), leaves)
                for positions, leaves in self._by_rank
            ]
            self._plans[names] = make_plan(schemas, JoinOptions(), self._naming)
        return self._plans[names]


# A training loop sends the same shapes step after step.
_read_cached = functools.lru_cache(maxsize=32)(_Layout)


def _describe(own: Mapping[str, Tensor]) -> tuple[bytes, list[Tensor]]:
    key = tuple([(name, type(x), x.dtype, x.shape, x.device) for name, x in own.items()])
    if key in _descriptions:
        return _descriptions[key], list(own.values())
    schema, blocks = pack(own, "")
    entries = [(name, *leaf[1:4]) for name, leaf in zip(own, schema.leaves, strict=True)]
    description = json.dumps(entries, separators=(",", ":")).encode()
    if all(type(each) is Tensor for each in own.values()):  # `pack` converts the others
        if len(_descriptions) >= _MOST_DESCRIPTIONS:
            _descriptions.clear()
        _descriptions[key] = description
    return description, blocks


def _decode(description: bytes) -> tuple[dict[str, int], list[Leaf]]:
    entries = json.loads(description)
    leaves = [Leaf("tensor", dtype, tuple(shape), device) for _, dtype, shape, device in entries]
    return {entry[0]: position for position, entry in enumerate(entries)}, leaves
