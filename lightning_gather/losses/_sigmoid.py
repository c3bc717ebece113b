"""The sigmoid core: a binary cross-entropy for each pair, summed, for each row of all ranks."""

import torch.nn.functional as F

from lightning_gather.losses._batch import LOG2_E, Batch
from lightning_gather.losses._gradients import Gradients
from lightning_gather.losses._graph import Outcome
from lightning_gather.losses._keys import Keys
from lightning_gather.losses._tiles._interface import Pairs


def paired_sigmoid(batch: Batch, keys: Keys | None) -> Outcome:
    """Each row has one positive, its partner. Columns with the row's key are no negatives."""
    assert batch.positives is not None
    gradients = Gradients(batch)
    pairs = Pairs(batch.own.start, None if keys is None else keys.of_columns)
    of_negatives, for_bias = gradients.walk(pairs).sigmoid()
    positives = batch.positives[batch.own] * batch.scale + batch.by_rank[0].bias
    weights = -(-positives).sigmoid()
    gradients.add_positives(weights)
    total = of_negatives / LOG2_E - F.logsigmoid(positives).sum()
    return gradients.deliver(total, batch.size, for_bias + weights.sum())
