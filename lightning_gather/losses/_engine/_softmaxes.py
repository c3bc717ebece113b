"""All softmaxes of a loss: two passes over the tiles, and between them the sums over ranks."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from lightning_gather._similarity import LOG_SUM, Logits, ScoreMatrix, Softmax, new_sums
from lightning_gather.losses._engine._description import Block
from lightning_gather.losses._engine._global_batch import GlobalBatch
from lightning_gather.losses._engine._gradients import Gradients

_FLOAT64_SAFE_LOGIT = 900  # 2 to this power, summed over any batch, is still a normal float64
# Up to this size of all ranks' sums, to gather and join them beats a reduction.
_GATHERED_BYTES_ON_CPU, _GATHERED_BYTES = 2**19, 2**23


class Softmaxes:
    """``sums`` is ``(softmaxes, k, N)``. ``log_sum_exp`` and ``targets`` are ``(softmaxes, N)``.

    A softmax that only rows feed is filled for this rank's rows alone.
    """

    def __init__(
        self,
        batch: GlobalBatch,
        blocks: Sequence[Block],
        *,
        has_targets: bool = False,
        to_beat: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> None:
        """``bias`` is that of each row's positive."""
        self._batch, self._to_beat, self._bias = batch, to_beat, bias
        self._blocks = [each for block in blocks for each in (block, block.teacher) if each]
        self._fed_by_columns = [
            x.column_softmax for x in self._blocks if x.column_softmax is not None
        ]
        count = 1 + max([x.row_softmax for x in self._blocks] + self._fed_by_columns)
        self.sums = new_sums(
            batch.like, count, batch.size, targets=has_targets, to_beat=to_beat is not None
        )
        self.log_sum_exp = batch.like.new_empty(count, batch.size)
        self.targets = batch.like.new_empty(count, batch.size) if has_targets else None
        self.gradients = Gradients(batch, blocks, self._score)

    def run(self, finish: Callable[[slice], None]) -> Tensor:
        """``finish`` fills ``log_sum_exp`` and ``targets`` for a span of rows, from their sums.

        Every rank must call this. It returns the sums of the second pass.
        """
        loop, start, totals = self.gradients.loop, self._batch.own.start, []
        for strip in loop.strips():
            loop.add_sums(strip)
            if self._fed_by_columns:  # then this is the only strip, on every rank
                self._join_ranks()
                finish(slice(None))
            else:
                finish(slice(start + strip.start, start + strip.stop))
            if (total := loop.add_gradients(strip)) is not None:
                totals.append(total)
        return sum(totals[1:], totals[0]) if totals else self._batch.like

    def _score(self, block: Block) -> ScoreMatrix:
        def softmax(index: int) -> Softmax:
            targets = None if self.targets is None else self.targets[index]
            return Softmax(self.sums[index], self.log_sum_exp[index], targets, self._to_beat)

        return ScoreMatrix(
            "softmax" if block.teacher is None else "distillation",
            self._logits(block),
            block.mask,
            softmax(block.row_softmax).select(self._batch.own),
            None if block.column_softmax is None else softmax(block.column_softmax),
            block.labels,
            block.teacher and self._score(block.teacher),
        )

    def _logits(self, block: Block) -> Logits:
        logits = self._batch.logits(block.rows, block.columns, block.scale)
        if block.bias is not None:
            logits = logits._replace(column_bias=block.bias)
        if block.bias is not None and logits.largest < math.inf:
            logits = logits._replace(largest=logits.largest + block.bias.abs().amax().item())
        if self._bias is not None and logits.largest < math.inf:
            lowest = logits.lowest_log_sum_exp + self._bias.amin().item()
            logits = logits._replace(lowest_log_sum_exp=lowest)
        return logits

    def _join_ranks(self) -> None:
        batch, comm = self._batch, self._batch.scorers
        if comm.size == 1:
            return
        sums = self.sums[min(self._fed_by_columns) :]
        limit = _GATHERED_BYTES_ON_CPU if sums.is_cpu else _GATHERED_BYTES
        if sums.nbytes * comm.size <= limit:
            parts = comm.all_gather_flat(sums.view(-1)).view(comm.size, *sums.shape)
            for index, out in enumerate(sums):
                batch.kernels.merge_sums(parts[:, index], out)
            return
        largest = max(self._logits(x).largest for x in self._blocks)
        shift: Tensor | float = 0.0
        if largest <= _FLOAT64_SAFE_LOGIT:
            powers = sums.double()
        else:  # it takes a second exchange to find a safe shift
            logs = sums[:, LOG_SUM]
            powers, shift = sums, comm.all_reduce(logs.flatten(), "max").view_as(logs)
        powers[:, LOG_SUM].sub_(shift).exp2_()
        joined = comm.all_reduce(powers.view(-1)).view_as(sums)
        joined[:, LOG_SUM].log2_().add_(shift)
        sums.copy_(joined)
