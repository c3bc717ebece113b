"""The public gathers."""

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import Options, check_layout_options, exchange, get_context
from lightning_gather._torch_internals import never_compiled
from lightning_gather.collectives._equal_sizes import gather_equal_sizes

_SHAPE_HINT = "; pass concat=False to get one entry per rank"


def all_gather(
    data: Any,
    *,
    dim: int = 0,
    concat: bool = True,
    group: ProcessGroup | None = None,
    chunk_bytes: int | None = None,
    equal_sizes: bool = False,
    allow_pickle: bool = False,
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

    Raises:
        GatherMismatchError: On every rank, if ranks disagree on a shape, a dtype, a key or an
            option, or if only some of them fail.

    Example:
        >>> import torch
        >>> all_gather({"id": torch.tensor([4, 7]), "name": ["four", "seven"], "loss": 0.5})
        {'id': tensor([4, 7]), 'name': ['four', 'seven'], 'loss': tensor([0.5000], dtype=torch.float64)}
    """  # noqa: E501
    if equal_sizes:
        check_layout_options(dim, chunk_bytes)
        return gather_equal_sizes(data, dim, concat, group, chunk_bytes)
    options = Options(dim, concat, None, chunk_bytes, None, allow_pickle, True, "data", _SHAPE_HINT)
    return _agree_then_send("all_gather", data, group, options)


def gather(
    data: Any,
    *,
    dst: int = 0,
    dim: int = 0,
    concat: bool = True,
    group: ProcessGroup | None = None,
    chunk_bytes: int | None = None,
    allow_pickle: bool = False,
) -> Any:
    """As :func:`all_gather`, but only the global rank ``dst`` holds the result, detached.

    Every rank of the group must call this. The others get ``None``.

    Example:
        >>> import torch
        >>> gather(torch.tensor([1, 2]))
        tensor([1, 2])
    """
    options = Options(dim, concat, dst, chunk_bytes, None, allow_pickle, False, "data", _SHAPE_HINT)
    return _agree_then_send("gather", data, group, options)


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

        Example:
            >>> import torch
            >>> GatherLayer.apply(torch.ones(2))
            (tensor([1., 1.]),)
        """

        def checked() -> Tensor:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"tensor must be a Tensor, but got a {type(tensor).__name__}.")
            return tensor

        options = Options(concat=False, differentiable=True, root="tensor")
        return tuple(exchange(get_context(group), "GatherLayer", checked, options))


@never_compiled
def _agree_then_send(name: str, data: Any, group: ProcessGroup | None, options: Options) -> Any:
    return exchange(get_context(group), _describe(name, options), lambda: data, options)


def _describe(name: str, options: Options) -> str:
    """The call with the options that all ranks must share, defaults left out."""
    shared = [f"dst={options.dst}"] if options.dst is not None else []
    if not options.concat:
        shared.append("concat=False")
    elif options.dim != 0:
        shared.append(f"dim={options.dim}")
    if options.allow_pickle:
        shared.append("allow_pickle=True")
    return f"{name}({', '.join(shared)})" if shared else name
