"""The public gathers."""

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import (
    GatherOptions,
    check_layout_options,
    current_step,
    gather_tree,
    get_context,
)
from lightning_gather._torch_internals import never_compiled
from lightning_gather.collectives._equal_sizes import gather_equal_sizes
from lightning_gather.collectives._stand_ins import graph_links, without_rows

_SHAPE_HINT = "; pass concat=False to get one entry per rank. To pad instead, pass pad_value"


def all_gather(
    data: Any,
    *,
    dim: int = 0,
    concat: bool = True,
    group: ProcessGroup | None = None,
    chunk_bytes: int | None = None,
    equal_sizes: bool = False,
    allow_pickle: bool = False,
    pad_value: float | None = None,
) -> Any:
    """Give every rank the data of all ranks, in rank order.

    Every rank of the group must call this, with any number of rows or none. With no process group
    it returns a copy, of the types and shapes that many ranks would give.

    The result is differentiable. Its backward pass sums over ranks and hands each rank its own
    rows. If any rank's input needs a gradient, every rank's output does, and every rank must run
    that backward pass.

    Args:
        data: Tensors, numpy arrays, numbers and strings, nested in dicts, lists, tuples and
            dataclasses. A list of plain values, a tuple of strings and a ``Rows`` are columns,
            joined end to end. ``None``, ``[]`` and ``torch.empty(0)`` add nothing.
        dim: The dimension to join along, and the only one that may differ between ranks.
        concat: If false, return a list with each rank's ``data``, of any shapes.
        group: The ranks that take part. By default the strategy's, or else the world.
        chunk_bytes: Send in pieces, so that staging memory stays near this size.
        equal_sizes: Your promise that all ranks pass the same structure, shapes, dtypes and
            options. Nothing is checked and the host does not wait, so the call traces under
            ``torch.compile(fullgraph=True)``. It takes tensors, numpy arrays and numbers.
        allow_pickle: Send other objects by pickle, which lets a peer run code on this rank.
        pad_value: Let the other dimensions differ too, and fill each at its end with this number up
            to the largest of any rank, as for token ids.

    Raises:
        GatherMismatchError: On every rank, if ranks disagree on a shape, a dtype, a key or an
            option, or if only some of them fail.

    Examples:
        >>> import torch
        >>> all_gather({"id": torch.tensor([4, 7]), "name": ["four", "seven"], "loss": 0.5})
        {'id': tensor([4, 7]), 'name': ['four', 'seven'], 'loss': tensor([0.5000], dtype=torch.float64)}
    """  # noqa: E501
    if equal_sizes:
        check_layout_options(dim, chunk_bytes)
        return gather_equal_sizes(data, dim, concat, group, chunk_bytes)
    return _gather(
        "all_gather", data, group, None, dim, concat, chunk_bytes, allow_pickle, pad_value
    )


def gather(
    data: Any,
    *,
    dst: int = 0,
    dim: int = 0,
    concat: bool = True,
    group: ProcessGroup | None = None,
    chunk_bytes: int | None = None,
    allow_pickle: bool = False,
    pad_value: float | None = None,
) -> Any:
    """As ``all_gather``, but only the global rank ``dst`` holds the result, detached.

    Every rank of the group must call this. The others get ``None``.

    Examples:
        >>> import torch
        >>> gather(torch.tensor([1, 2]))
        tensor([1, 2])
    """
    return _gather("gather", data, group, dst, dim, concat, chunk_bytes, allow_pickle, pad_value)


class GatherLayer:
    """A gather with gradients, under the name that contrastive code knows.

    The backward pass sums over ranks. The common snippet of this name only slices, which leaves an
    encoder 1/W of its gradient; do not multiply the loss by the world size here.
    """

    @staticmethod
    @never_compiled
    def apply(tensor: Tensor, group: ProcessGroup | None = None) -> tuple[Tensor, ...]:
        """Return each rank's ``tensor``. Sizes may differ.

        Every rank of the group must call this, and run its backward pass.

        Examples:
            >>> import torch
            >>> GatherLayer.apply(torch.ones(2))
            (tensor([1., 1.]),)
        """
        with get_context(group).preparing("GatherLayer"):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"tensor must be a Tensor, but got a {type(tensor).__name__}.")
        return tuple(_gather("GatherLayer", tensor, group, concat=False, root="tensor"))


@never_compiled
def _gather(
    name: str,
    data: Any,
    group: ProcessGroup | None,
    dst: int | None = None,
    dim: int = 0,
    concat: bool = True,
    chunk_bytes: int | None = None,
    allow_pickle: bool = False,
    pad_value: float | None = None,
    root: str = "data",
) -> Any:
    comm, call = get_context(group), _describe(name, dst, dim, concat, allow_pickle, pad_value)
    unused: tuple[Tensor, ...] = ()
    if current_step().leaves_out_rows():
        current_step().has_gathered_rows = True
        with comm.preparing(call):
            check_layout_options(dim, chunk_bytes)
            data, unused = without_rows(data, root, dim, concat), graph_links(data, root)
    options = GatherOptions(
        dim,
        concat,
        dst,
        chunk_bytes,
        pad_value,
        allow_pickle,
        dst is None,
        root,
        _SHAPE_HINT,
        unused,
    )
    return gather_tree(comm, call, data, options)


def _describe(
    name: str, dst: int | None, dim: int, concat: bool, allow_pickle: bool, pad_value: object
) -> str:
    """The call with the options that all ranks must share, defaults left out."""
    shared = [f"dst={dst}"] if dst is not None else []
    if not concat:
        shared.append("concat=False")
    elif dim != 0:
        shared.append(f"dim={dim}")
    if allow_pickle:
        shared.append("allow_pickle=True")
    if pad_value is not None:
        shared.append(f"pad_value={pad_value}")
    return f"{name}({', '.join(shared)})" if shared else name
