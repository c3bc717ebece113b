"""Tries on one row whether the encoder ignores padding, before any chunk loses its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_gather._torch_internals import without_compiling
from lightning_gather._tree import child_paths, flatten_node
from lightning_gather.losses._grad_cache._inputs import Batch
from lightning_gather.losses._grad_cache._outputs import ROOT
from lightning_gather.losses._grad_cache._reminders import reminder_for
from lightning_gather.losses._grad_cache._rounding import Rounding
from lightning_gather.losses._grad_cache._splitting import Chunk, Sides, split

_SLACK = 3.0  # other shapes take other kernels, which round otherwise
_CHANGES = (
    "the encoder's output changes without it. chunk_mask must name a mask that is 1 for tokens and "
    "0 for padding. With absolute positions, pad on the right, or pass position_ids of the mask's "
    "shape."
)


class _Finding(NamedTuple):
    is_ignored: bool
    per_token: Mapping[str, bool] = {}  # by each output's path


class PaddingTrial:
    """An encoder may count positions from the first column, or take a mask that marks padding."""

    def __init__(
        self, batch: Batch, encoder: Any, modules: Sequence[nn.Module], *topic: Any
    ) -> None:
        assert batch.mask is not None
        self._batch, self._mask, length = batch, batch.mask, batch.mask.shape[1]
        # The row that loses the most, on as many sides as any.
        losses = {
            (start > 0) + (end < length) + 1 - (end - start) / length: row
            for row, (start, end) in enumerate(batch.spans)
            if start < end
        }
        self._row = losses[max(losses)] if losses else None
        start, end = (0, length) if self._row is None else batch.spans[self._row]
        self._padded = Sides(start > 0, end < length)
        # An input that is by chance as wide as this batch is long would lose columns too.
        cut_inputs = tuple(x.shape[:2] == batch.mask.shape for x in batch.tensors)
        self._reminder = reminder_for(encoder, modules, self._padded, cut_inputs, *topic)
        self.is_due = any(self._padded) and self._reminder.count_call() and self._is_ignored
        self.warning: str | None = None

    @property
    def sides(self) -> Sides:
        """Where chunks may lose their padding."""
        return self._padded if self._is_ignored else Sides()

    @property
    def per_token(self) -> Mapping[str, bool]:
        return self._reminder.finding.per_token if self._reminder.finding else {}

    @property
    def _is_ignored(self) -> bool:
        return self._reminder.finding is None or self._reminder.finding.is_ignored

    def run(
        self, rehearse: Callable[[Chunk], Any], rounding: Rounding, rows: int, has_peers: bool
    ) -> None:
        """Two forward passes on ``rows`` copies of the row. Any peers must make them too."""
        order = [self._row or 0] * rows if self._batch.rows else []
        whole, cut = (
            split(self._batch, order, [len(order)], x)[0] for x in (Sides(), self._padded)
        )
        cause = _CHANGES
        try:
            with without_compiling():
                outputs = [dict(_tensors_by_path(rehearse(chunk), ROOT)) for chunk in (whole, cut)]
            if not self.is_due:
                return
            finding = self._compare(outputs[0], outputs[1], cut, rounding)
        except Exception as error:
            if has_peers:
                raise
            # The encoder may need its full length. Any other error comes again in the real pass.
            finding, cause = _Finding(is_ignored=False), f"a trial without it raised {error!r}."
        self._reminder.finding = finding
        if not finding.is_ignored:
            self.warning = f"chunked_forward keeps the padding, which is slower, because {cause}"

    def _compare(
        self, wholes: dict[str, Tensor], cuts: dict[str, Tensor], chunk: Chunk, rounding: Rounding
    ) -> _Finding:
        is_token = self._mask[self._row, chunk.columns] != 0
        per_token, verdicts = dict.fromkeys(cuts, False), []
        for path, cut in cuts.items():
            whole = wholes[path]
            if whole.shape != cut.shape and cut.shape[:2] == (chunk.rows, chunk.length):
                per_token[path] = True
                is_padding = ~is_token.to(cut.device).view(-1, *[1] * (cut.ndim - 2))
                whole, cut = (x.masked_fill(is_padding, 0) for x in (whole[:, chunk.columns], cut))
            if whole.shape != cut.shape:
                return _Finding(is_ignored=False)
            verdicts.append(rounding.differ(whole, cut, _SLACK))
        return _Finding(not any(verdicts), per_token)


def _tensors_by_path(data: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(data, Tensor):
        yield path, data
    elif (node := flatten_node(data)) is not None:
        for child, child_path in zip(node.children, child_paths(path, node), strict=True):
            yield from _tensors_by_path(child, child_path)
