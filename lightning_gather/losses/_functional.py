"""The losses as functions, for models that own their temperature.

Each names its inputs, and lists the blocks of logits that it scores.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._similarity import Impl, Mask
from lightning_gather.losses._engine import (
    Block,
    GlobalBatch,
    LossInputs,
    Outcome,
    Source,
    compiled_whole,
    evaluate,
    labelled_softmax,
    paired_sigmoid,
    paired_softmax,
)
from lightning_gather.losses._inputs import (
    check_smoothing,
    checked_pairs,
    checked_vectors,
    ids_by_row,
    numbers_by_row,
)

_VIEWS = "the stack of view1 and view2"


@compiled_whole("a", "b", stats=("accuracy", "reverse_accuracy"))
def clip_loss(
    a: Tensor,
    b: Tensor,
    logit_scale: float | Tensor,
    *,
    ids: Tensor | Sequence[str] | None = None,
    weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    normalize: bool = True,
    group: ProcessGroup | None = None,
    impl: Impl = "auto",
    return_stats: bool = False,
) -> Any:
    """CLIP's loss over the pairs of all ranks: the mean cross-entropy of both directions.

    Every rank of the group must call this, with any number of pairs or none, and gets the global
    loss. Once DDP or FSDP has averaged over ranks, each parameter's gradient is that of one process
    on the joined batch. If you weight the loss, use the same weight on every rank.

    Args:
        a: ``(n, d)``. Row i matches row i of ``b``.
        b: ``(n, d)``. Only this side is gathered.
        logit_scale: 1 / temperature, the same on every rank.
        ids: ``(n,)`` integers or strings that name the item behind each pair. Pairs with equal ids
            are left out of each other's negatives, across ranks too.
        weights: ``(n,)``, not negative. The loss and the statistics are then weighted means over
            all ranks' pairs. A pair of weight 0 is still a negative for the others.
        label_smoothing: The share of each target that is spread over its candidates.
        normalize: Scale rows to unit length first.
        group: The ranks that share the batch. By default the strategy's, or else the world.
        impl: The kernels: ``"torch"``, ``"triton"``, or ``"auto"`` for Triton on CUDA.
        return_stats: Return ``(loss, stats)``. ``stats["accuracy"]`` is the share of all rows of
            ``a`` whose positive beats every negative, and ``"reverse_accuracy"`` that of ``b``.

    Returns:
        A scalar in float32, or in float64 for such inputs.

    Examples:
        >>> clip_loss(torch.eye(4), torch.eye(4), logit_scale=2.0)
        tensor(0.3408)
    """

    accuracies = {"accuracy": slice(0, 1), "reverse_accuracy": slice(1, 2)} if return_stats else {}

    def describe() -> LossInputs:
        check_smoothing(label_smoothing)
        return _two_towers(a, b, ids, weights, normalize, logit_scale=logit_scale)

    def score(batch: GlobalBatch) -> Outcome:
        block = Block("a", "b", batch.pair_mask("ids"), column_softmax=1)
        return paired_softmax(
            batch,
            [block],
            smoothing=label_smoothing,
            accuracies=accuracies,
            weights=batch.per_row("weights"),
        )

    agreed = {"label_smoothing": label_smoothing or 0, "return_stats": bool(return_stats)}
    agreed["normalize"] = bool(normalize)
    return evaluate("clip_loss", describe, score, impl, group, accuracies, **agreed)


@compiled_whole("a", "b")
def siglip_loss(
    a: Tensor,
    b: Tensor,
    logit_scale: float | Tensor,
    logit_bias: float | Tensor,
    *,
    ids: Tensor | Sequence[str] | None = None,
    normalize: bool = True,
    group: ProcessGroup | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """SigLIP's loss: a binary cross-entropy for each pair, summed, over the number of all rows.

    ``logit_bias`` is added to every logit, and is the same on every rank. The other arguments, the
    result and the gradient rule are those of ``clip_loss``. Every rank must call this.

    Examples:
        >>> siglip_loss(torch.eye(4), torch.eye(4), logit_scale=10.0, logit_bias=-10.0)
        tensor(0.6933)
    """

    def describe() -> LossInputs:
        return _two_towers(
            a, b, ids, None, normalize, logit_scale=logit_scale, logit_bias=logit_bias
        )

    def score(batch: GlobalBatch) -> Outcome:
        return paired_sigmoid(batch, [Block("a", "b", batch.pair_mask("ids"))])

    return evaluate("siglip_loss", describe, score, impl, group, normalize=bool(normalize))


def _by_view(gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    if (stack := gradients.get(_VIEWS)) is None:
        return gradients
    return gradients | {"view1": stack[0::2], "view2": stack[1::2]}


@compiled_whole("view1", "view2", by_argument=_by_view)
def nt_xent_loss(
    view1: Tensor,
    view2: Tensor,
    logit_scale: float | Tensor,
    *,
    normalize: bool = True,
    group: ProcessGroup | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """SimCLR's loss: each view must pick its sample's other view among the views of all ranks.

    ``view1`` and ``view2`` are ``(n, d)``. The other arguments, the result and the gradient rule
    are those of ``clip_loss``. Every rank must call this.

    Examples:
        >>> nt_xent_loss(torch.eye(4), torch.eye(4), logit_scale=2.0)
        tensor(0.5944)
    """

    name = _VIEWS

    def describe() -> LossInputs:
        first, second = checked_pairs(view1=view1, view2=view2)
        if not len(first):
            second = second.view_as(first)
        views = torch.stack([first, second], dim=1).flatten(0, 1)  # a sample's two are neighbours
        sources, numbers = {name: Source(views, is_gathered=True)}, {"logit_scale": logit_scale}
        return LossInputs(sources, numbers, normalize, ((name, name),))

    def score(batch: GlobalBatch) -> Outcome:
        samples = torch.arange(batch.size, device=batch.like.device) // 2
        mask = Mask(keys=((samples[batch.own], samples),))
        return paired_softmax(batch, [Block(name, name, mask, column_softmax=1)])

    return evaluate("nt_xent_loss", describe, score, impl, group, normalize=bool(normalize))


@compiled_whole("features")
def supcon_loss(
    features: Tensor,
    labels: Tensor | Sequence[str],
    logit_scale: float | Tensor,
    *,
    normalize: bool = True,
    group: ProcessGroup | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """The supervised contrastive loss: a row's positives are all ranks' others with its label.

    It is the mean over the rows that have a positive, and 0 if none has. The other arguments, the
    result and the gradient rule are those of ``clip_loss``. Every rank must call this.

    Args:
        features: ``(n, d)``, or ``(n, views, d)`` for several views of each sample.
        labels: ``(n,)`` integers or strings.

    Examples:
        >>> supcon_loss(torch.eye(2).repeat(2, 1), torch.tensor([0, 1, 0, 1]), logit_scale=2.0)
        tensor(0.2395)
    """

    def describe() -> LossInputs:
        rows = checked_vectors("features", features, grouped=True)
        samples = features if features.ndim < 3 else features.flatten(1)
        ids = ids_by_row("labels", labels, samples, "features")
        if ids.values is None and len(rows):
            raise TypeError("labels must hold integers or strings, but got None.")
        if ids.values is not None and features.ndim == 3:
            ids = ids._replace(values=ids.values.repeat_interleave(features.shape[1]))
        sources, numbers = (
            {"features": Source(rows, is_gathered=True)},
            {"logit_scale": logit_scale},
        )
        return LossInputs(sources, numbers, normalize, per_row={"labels": ids})

    def score(batch: GlobalBatch) -> Outcome:
        every = batch.ids("labels")
        assert every is not None
        block = Block("features", "features", batch.pair_mask(), column_softmax=1)
        return labelled_softmax(batch, block._replace(labels=(every[batch.own], every)))

    return evaluate("supcon_loss", describe, score, impl, group, normalize=bool(normalize))


def _two_towers(
    a: Any, b: Any, ids: Any, weights: Any, normalize: bool, **numbers: Tensor | float
) -> LossInputs:
    rows, columns = checked_pairs(a=a, b=b)
    sources = {"a": Source(rows), "b": Source(columns, is_gathered=True)}
    per_row = {"ids": ids_by_row("ids", ids, a, "a")}
    per_row["weights"] = numbers_by_row("weights", weights, a, "a")
    return LossInputs(sources, numbers, normalize, (("a", "b"),), per_row)
