"""The losses as functions, for models that own their temperature.

Each describes a rank's share of the batch, and names the core that scores it.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._torch_internals import never_compiled
from lightning_gather.losses._batch import Batch
from lightning_gather.losses._evaluation import evaluate
from lightning_gather.losses._graph import Outcome
from lightning_gather.losses._inputs import (
    check_smoothing,
    checked_ids,
    checked_negatives,
    checked_pairs,
    checked_vectors,
)
from lightning_gather.losses._keys import Keys, keys_of
from lightning_gather.losses._share import Settings, Share
from lightning_gather.losses._sigmoid import paired_sigmoid
from lightning_gather.losses._softmax import labelled_softmax, paired_softmax
from lightning_gather.losses._tiles._choice import Impl


@never_compiled
def clip_loss(
    a: Tensor,
    b: Tensor,
    logit_scale: float | Tensor,
    *,
    ids: Tensor | None = None,
    label_smoothing: float = 0.0,
    normalize: bool = True,
    group: ProcessGroup | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """CLIP's loss over the pairs of all ranks: the mean cross-entropy of both directions.

    Every rank of the group must call this, with any number of pairs or none, and gets the global
    loss. Once DDP or FSDP has averaged over ranks, each parameter's gradient is that of one process
    on the joined batch. If you weight the loss, use the same weight on every rank.

    Args:
        a: ``(n, d)``. Row i matches row i of ``b``.
        b: ``(n, d)``. Only this side is gathered.
        logit_scale: 1 / temperature, the same on every rank.
        ids: ``(n,)`` integers that name the item behind each pair. Pairs with equal ids are left
            out of each other's negatives, across ranks too.
        label_smoothing: The share of each target that is spread over its candidates.
        normalize: Scale rows to unit length first.
        group: The ranks that share the batch. By default the strategy's, or else the world.
        impl: The tile kernels: ``"torch"``, which ``"auto"`` picks, or ``"triton"``.

    Returns:
        A scalar in float32, or in float64 for such inputs.

    Example:
        >>> clip_loss(torch.eye(4), torch.eye(4), logit_scale=2.0)
        tensor(0.3408)
    """

    def describe() -> Share:
        check_smoothing(label_smoothing)
        return Share(*checked_pairs(a=a, b=b), "b", ids=checked_ids("ids", ids, a))

    def core(batch: Batch) -> Outcome:
        return paired_softmax(batch, keys_of(batch), both_ways=True, smoothing=label_smoothing)

    settings = Settings(logit_scale, normalize, impl)
    return evaluate(
        "clip_loss", describe, core, settings, group, label_smoothing=label_smoothing or 0
    )


@never_compiled
def siglip_loss(
    a: Tensor,
    b: Tensor,
    logit_scale: float | Tensor,
    logit_bias: float | Tensor,
    *,
    ids: Tensor | None = None,
    normalize: bool = True,
    group: ProcessGroup | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """SigLIP's loss: a binary cross-entropy for each pair, summed, over the number of all rows.

    ``logit_bias`` is added to every logit, and is the same on every rank. The other arguments, the
    result and the gradient rule are those of :func:`clip_loss`. Every rank must call this.

    Example:
        >>> siglip_loss(torch.eye(4), torch.eye(4), logit_scale=10.0, logit_bias=-10.0)
        tensor(0.6933)
    """

    def describe() -> Share:
        return Share(*checked_pairs(a=a, b=b), "b", ids=checked_ids("ids", ids, a))

    def core(batch: Batch) -> Outcome:
        return paired_sigmoid(batch, keys_of(batch))

    settings = Settings(logit_scale, normalize, impl, logit_bias)
    return evaluate("siglip_loss", describe, core, settings, group)


@never_compiled
def info_nce_loss(
    queries: Tensor,
    documents: Tensor,
    logit_scale: float | Tensor,
    *,
    negatives: Tensor | None = None,
    ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    label_smoothing: float = 0.0,
    normalize: bool = True,
    group: ProcessGroup | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """The mean cross-entropy of each query over the documents and hard negatives of all ranks.

    The other arguments, the result and the gradient rule are those of :func:`clip_loss`. Every rank
    must call this.

    Args:
        queries: ``(n, d)``. Row i matches row i of ``documents``.
        documents: ``(n, d)``.
        negatives: ``(m, d)`` or ``(n, k, d)``, in any number on each rank. All queries see all.
        ids: ``(n,)`` integers that name the documents. A candidate with the id of a query's own
            document is left out of that query's negatives.
        negative_ids: The same for ``negatives``: ``(m,)`` or ``(n, k)``. It needs ``ids``.

    Example:
        >>> info_nce_loss(torch.eye(4), torch.eye(4), 2.0, negatives=torch.ones(1, 4))
        tensor(0.5732)
    """

    def describe() -> Share:
        check_smoothing(label_smoothing)
        rows, columns = checked_pairs(queries=queries, documents=documents)
        share = Share(rows, columns, "documents", ids=checked_ids("ids", ids, rows))
        if negatives is None:
            if negative_ids is not None and len(negative_ids):
                raise ValueError("negative_ids needs negatives, but negatives is None.")
            return share
        return share._replace(
            negatives=checked_negatives(negatives, columns),
            negative_ids=checked_ids("negative_ids", negative_ids, negatives),
        )

    def core(batch: Batch) -> Outcome:
        return paired_softmax(batch, keys_of(batch), both_ways=False, smoothing=label_smoothing)

    settings = Settings(logit_scale, normalize, impl)
    return evaluate(
        "info_nce_loss", describe, core, settings, group, label_smoothing=label_smoothing or 0
    )


@never_compiled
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
    are those of :func:`clip_loss`. Every rank must call this.

    Example:
        >>> nt_xent_loss(torch.eye(4), torch.eye(4), logit_scale=2.0)
        tensor(0.5944)
    """

    def describe() -> Share:
        first, second = checked_pairs(view1=view1, view2=view2)
        if not len(first):
            second = second.view_as(first)
        views = torch.stack([first, second], dim=1).flatten(0, 1)  # a sample's two are neighbours
        neighbours = torch.arange(len(views), device=views.device) ^ 1
        return Share(views, None, "the stack of view1 and view2", partners=neighbours)

    def core(batch: Batch) -> Outcome:
        samples = torch.arange(batch.size, device=batch.logits.rows.values.device) // 2
        return paired_softmax(batch, Keys(samples, batch.size), both_ways=True)

    return evaluate("nt_xent_loss", describe, core, Settings(logit_scale, normalize, impl), group)


@never_compiled
def supcon_loss(
    features: Tensor,
    labels: Tensor,
    logit_scale: float | Tensor,
    *,
    normalize: bool = True,
    group: ProcessGroup | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """The supervised contrastive loss: a row's positives are all ranks' others with its label.

    It is the mean over the rows that have a positive, and 0 if none has. The other arguments, the
    result and the gradient rule are those of :func:`clip_loss`. Every rank must call this.

    Args:
        features: ``(n, d)``, or ``(n, views, d)`` for several views of each sample.
        labels: ``(n,)`` integers.

    Example:
        >>> supcon_loss(torch.eye(2).repeat(2, 1), torch.tensor([0, 1, 0, 1]), logit_scale=2.0)
        tensor(0.2395)
    """

    def describe() -> Share:
        rows = checked_vectors("features", features, grouped=True)
        ids = checked_ids("labels", labels, features if features.ndim < 3 else features.flatten(1))
        if ids is None and len(rows):
            raise TypeError("labels must hold integers, but got None.")
        if ids is not None and features.ndim == 3:
            ids = ids.repeat_interleave(features.shape[1])
        return Share(rows, None, "features", partners=None, ids=ids)

    def core(batch: Batch) -> Outcome:
        assert batch.ids is not None
        return labelled_softmax(batch, Keys(batch.ids, batch.size))

    return evaluate("supcon_loss", describe, core, Settings(logit_scale, normalize, impl), group)
