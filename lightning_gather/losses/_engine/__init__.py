"""What all losses share. A loss names its inputs, and lists the blocks of logits that it scores.

The engine gathers, runs the tiles, sends the gradients to their owners and joins the autograd
graph. Shapes live on the host and numbers on the device, so no step waits for an accelerator.
"""

from lightning_gather.losses._engine._compiling import compiled_whole
from lightning_gather.losses._engine._description import Block, LossInputs, Source
from lightning_gather.losses._engine._evaluation import evaluate
from lightning_gather.losses._engine._global_batch import LOG2_E, GlobalBatch
from lightning_gather.losses._engine._graph import Outcome
from lightning_gather.losses._engine._sigmoid import paired_sigmoid
from lightning_gather.losses._engine._softmax import (
    distilled_softmax,
    labelled_softmax,
    paired_softmax,
)

__all__ = [
    "LOG2_E",
    "Block",
    "GlobalBatch",
    "LossInputs",
    "Outcome",
    "Source",
    "compiled_whole",
    "distilled_softmax",
    "evaluate",
    "labelled_softmax",
    "paired_sigmoid",
    "paired_softmax",
]
