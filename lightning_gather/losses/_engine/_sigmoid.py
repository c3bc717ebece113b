"""The sigmoid loss: a binary cross-entropy for each pair, summed, for each row of all ranks."""

from collections.abc import Sequence

import torch.nn.functional as F

from lightning_gather._similarity import ScoreMatrix
from lightning_gather.losses._engine._description import Block
from lightning_gather.losses._engine._global_batch import LOG2_E, GlobalBatch
from lightning_gather.losses._engine._gradients import Gradients
from lightning_gather.losses._engine._graph import Outcome


def paired_sigmoid(batch: GlobalBatch, blocks: Sequence[Block]) -> Outcome:
    """Each row has one positive, which the masks hide. The visible pairs are its negatives."""

    def score(block: Block) -> ScoreMatrix:
        return ScoreMatrix(
            "sigmoid", batch.logits(block.rows, block.columns, block.scale), block.mask
        )

    gradients = Gradients(batch, blocks, score)
    sums = gradients.loop.add_gradients(slice(0, batch.own.stop - batch.own.start))
    of_negatives, for_bias = batch.like.new_zeros(2) if sums is None else sums
    scale, bias = batch.numbers["logit_scale"], batch.numbers["logit_bias"]
    positives = batch.own_positives(batch.anchors) * scale + bias
    weights = positives.neg().sigmoid_().neg_()
    total = of_negatives / LOG2_E - F.logsigmoid(positives).sum()
    totals = {"loss": total, "logit_bias": for_bias + weights.sum()}
    return gradients.deliver(totals, batch.size, weights)
