"""How every call on nested data begins: pack, handshake, and make the same plan on all ranks."""

import functools
import struct
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gather._comm._channels import Topology
from lightning_gather._comm._handshake import Handshake, exchange_metadata, short_name
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._tree import (
    JoinOptions,
    Leaf,
    Naming,
    Output,
    Plan,
    Schema,
    decode_schema,
    encode_schema,
    is_dense,
    make_plan,
    pack,
)

_SETTINGS = struct.Struct("<?Q")  # whether gradients are on, and chunk_bytes or 0
CACHED_METADATA_BYTES = 2**20  # a large world's, as long as each fits in its header
_INTEGERS = (int, np.integer)


class GatherOptions(NamedTuple):
    """Those without a comment are as in the public ``all_gather``."""

    dim: int = 0
    concat: bool = True
    dst: int | None = None  # the global rank that alone gets the result
    chunk_bytes: int | None = None
    pad_value: float | None = None
    allow_pickle: bool = False
    differentiable: bool = False
    root: str = ""  # what errors call the data
    shape_hint: str = ""  # the end of an error about shapes
    unused: tuple[Tensor, ...] = ()  # empty tensors that get a gradient along with the data
    mix_devices: bool = False  # as in `JoinOptions`


class Planned(NamedTuple):
    plan: Plan
    blocks: list[Tensor]  # this rank's, in their graph if gradients are recorded
    handshake: Handshake
    chunk_bytes: int | None  # the smallest that any rank asked for
    records_grad: bool


def plan_call(
    comm: Topology,
    call: str,
    data: Any,
    options: GatherOptions,
    *,
    sends_data: bool = True,
    elementwise: bool = False,
) -> Planned:
    """Every rank must call this. With ``sends_data``, small CPU leaves ride in the header."""
    records_grad = options.differentiable and torch.is_grad_enabled()
    try:
        _check_options(comm, options)
        schema, blocks, riding = _describe(data, options.root, options.allow_pickle, records_grad)
    except Exception as error:
        exchange_metadata(comm, call, failure=error)
        raise
    metadata = _SETTINGS.pack(records_grad, options.chunk_bytes or 0) + schema
    handshake = exchange_metadata(comm, call, metadata, riding if sends_data else ())
    layout = options.dim, options.concat, options.pad_value, elementwise, options.mix_devices
    naming = short_name(call), options.root, "rank", comm.ranks, options.shape_hint
    is_small = sum(map(len, handshake.metadata)) <= CACHED_METADATA_BYTES
    read = _read_metadata_cached if is_small else _read_metadata
    plan, chunk_bytes = read(handshake.metadata, layout, naming)
    return Planned(plan, blocks, handshake, chunk_bytes, records_grad)


def output_device(comm: Topology, blocks: list[Tensor], output: Output) -> torch.device:
    """That of this rank's own part, or else of any of its tensors, or else of its channel."""
    device_type = output.leaf.device
    if device_type != "cpu":
        for source, position, leaf, _ in output.parts:
            if source == comm.rank and leaf.device == device_type:
                return blocks[position].device
        for block in blocks:
            if block.device.type == device_type:
                return block.device
    return comm.device_for(device_type)


def check_layout_options(dim: int, chunk_bytes: int | None) -> None:
    if not isinstance(dim, _INTEGERS):
        raise TypeError(f"dim must be an int, but got {dim!r}.")
    if chunk_bytes is not None and not (isinstance(chunk_bytes, _INTEGERS) and chunk_bytes > 0):
        raise ValueError(f"chunk_bytes must be a positive int or None, but got {chunk_bytes!r}.")


def _describe(
    data: Any, root: str, allow_pickle: bool, records_grad: bool
) -> tuple[bytes, list[Tensor], list[Tensor]]:
    """The schema, the blocks, and those that may ride: the host would wait for a device's."""
    if type(data) is Tensor and data.is_cpu and is_dense(data):  # Python decides a small gather
        schema = _describe_cpu_tensor(data.dtype, data.shape, records_grad and data.requires_grad)
        return schema, [data], [data] if data.numel() else []
    described, blocks = pack(data, root, allow_pickle, records_grad)
    leaves = zip(described.leaves, blocks, strict=True)
    riding = [block for leaf, block in leaves if leaf.device == "cpu" and leaf.has_elements]
    return encode_schema(described), blocks, riding


@functools.lru_cache(maxsize=64)
def _describe_cpu_tensor(dtype: torch.dtype, shape: torch.Size, requires_grad: bool) -> bytes:
    leaf = Leaf("tensor", str(dtype).removeprefix("torch."), tuple(shape), "cpu", requires_grad)
    return encode_schema(Schema(0, [leaf]))


def _check_options(comm: Topology, options: GatherOptions) -> None:
    check_layout_options(options.dim, options.chunk_bytes)
    if options.dst is not None and options.dst not in comm.ranks:
        raise ValueError(
            f"dst must be the global rank of one of the group's {comm.size} ranks, "
            f"but got {options.dst!r}."
        )
    if options.pad_value is not None:
        if not isinstance(options.pad_value, int | float | np.integer | np.floating | np.bool_):
            raise TypeError(f"pad_value must be a number or None, but got {options.pad_value!r}.")
        if not options.concat:
            raise ValueError("pad_value needs concat=True, as only joined data is padded.")


def _read_metadata(
    by_rank: tuple[bytes, ...], options: tuple[Any, ...], words: tuple[Any, ...]
) -> tuple[Plan, int | None]:
    """It takes plain tuples, which are quicker to make where the cache answers."""
    layout, naming = JoinOptions(*options), Naming(*words)
    # In a large world most ranks say the same.
    schemas = {text: decode_schema(text[_SETTINGS.size :]) for text in set(by_rank)}
    plan = make_plan([schemas[text] for text in by_rank], layout, naming)
    grad_modes, limits = zip(*map(_SETTINGS.unpack_from, by_rank), strict=True)
    if not all(grad_modes) and any(output.leaf.requires_grad for output in plan.outputs):
        modes = ("enabled" if mode else "disabled" for mode in grad_modes)
        raise GatherMismatchError(
            f"{naming.call}: gradients are {contrast(zip(naming.numbers, modes, strict=True))}. "
            "Every rank must join the backward pass; detach the data if there will be none."
        )
    return plan, min(filter(None, limits), default=None)


# A training loop sends the same shapes step after step.
_read_metadata_cached = functools.lru_cache(maxsize=32)(_read_metadata)
