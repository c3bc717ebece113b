"""The public function and its module."""

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import current_step, get_context
from lightning_gather._precision import accumulation_dtype, full_precision
from lightning_gather.losses._engine import compiled_whole
from lightning_gather.losses._engine._graph import attach_gradients
from lightning_gather.losses._engine._numbers import run_late_checks
from lightning_gather.losses._maxsim._batch import GlobalTexts, LocalTexts
from lightning_gather.losses._maxsim._inputs import check_together, checked_texts
from lightning_gather.losses._maxsim._scoring import score_batch
from lightning_gather.losses._temperature import TemperatureLoss


@compiled_whole("queries", "documents", "negatives", stats=("accuracy",))
def maxsim_loss(
    queries: Tensor,
    documents: Tensor,
    logit_scale: float | Tensor,
    *,
    query_mask: Tensor | None = None,
    document_mask: Tensor | None = None,
    negatives: Tensor | None = None,
    negative_mask: Tensor | None = None,
    ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    normalize: bool = True,
    return_stats: bool = False,
    group: ProcessGroup | None = None,
) -> Any:
    """InfoNCE on MaxSim scores, over the documents and hard negatives of all ranks.

    A score is the sum, over a query's real tokens, of the largest product with a real token of the
    document. A document with no real token is no candidate, and a pair in which either side has
    none is left out of the mean.

    The other arguments, the result and the gradient rule are those of ``info_nce_loss``. Every rank
    must call this. The numbers of rows and of tokens may differ by rank.

    Args:
        queries: ``(n, q, d)``. Row i matches row i of ``documents``.
        documents: ``(n, t, d)``.
        query_mask: ``(n, q)`` booleans or integers, nonzero for a real token. By default all are.
            Padding costs least if its mask is on the CPU, wherever the tokens are.
        document_mask: The same for ``documents``.
        negatives: ``(m, t, d)`` or ``(n, k, t, d)``, with a t of their own. All queries see all.
        negative_mask: The same for ``negatives``.
        normalize: Whether each token is brought to length 1.

    Examples:
        >>> import torch
        >>> tokens = torch.eye(4).view(2, 2, 4)
        >>> maxsim_loss(tokens, tokens, 1.0, query_mask=torch.tensor([[1, 1], [1, 0]]))
        tensor(0.2201)
    """
    call = f"maxsim_loss(normalize={bool(normalize)})"
    comm, step = get_context(group), current_step()
    with full_precision("cpu"):
        with comm.preparing(call):
            run_late_checks()
            sides = {
                "queries": (queries, "query_mask", query_mask),
                "documents": (documents, "document_mask", document_mask, "ids", ids),
            }
            extras = "negative_mask", negative_mask, "negative_ids", negative_ids
            if negatives is not None:
                sides["negatives"] = negatives, *extras
            for name, given in zip(extras[::2], extras[1::2], strict=True):
                if negatives is None and given is not None and len(given):
                    raise ValueError(f"{name} needs negatives, but negatives is None.")
            texts = {name: checked_texts(name, *each) for name, each in sides.items()}  # type: ignore[arg-type]
            check_together(texts)
            if step.leaves_out_rows():
                texts = {name: each.without_rows() for name, each in texts.items()}
            local = LocalTexts(texts, logit_scale, bool(normalize))
        batch = GlobalTexts(comm, call, local, bool(normalize))
        if any(batch.counts):
            with full_precision(batch.tokens.device.type):
                loss, gradients, stats = score_batch(batch, bool(normalize))
        else:
            loss = queries.new_zeros((), dtype=accumulation_dtype(queries.dtype))
            gradients = dict.fromkeys([*texts, "logit_scale"], loss.clone())
            stats = {"accuracy": loss.clone()}
    # A rank with no rows has no `requires_grad` to go by, so it follows the other ranks.
    if not any(batch.counts) or any(batch.meta["trains"]):
        tokens = {name: each.tokens for name, each in texts.items()}
        loss = attach_gradients(loss, gradients, tokens, {"logit_scale": logit_scale}, step)
    if local.documents and loss.requires_grad:
        step.has_loss_rows = True
    if batch.late_check:
        batch.late_check.follow(loss)
    return (loss, stats) if return_stats else loss


class MaxSimLoss(TemperatureLoss):
    """``maxsim_loss`` with a temperature of its own, and ``CLIPLoss``'s arguments.

    A score sums a cosine for each query token, so the default temperature is 1.
    """

    def __init__(
        self,
        temperature: float = 1.0,
        learn_temperature: bool = False,
        *,
        max_logit_scale: float | None = 100.0,
        normalize: bool = True,
        return_stats: bool = False,
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(temperature, learn_temperature, max_logit_scale, normalize, group, "auto")
        self.return_stats = return_stats

    def forward(
        self,
        queries: Tensor,
        documents: Tensor,
        negatives: Tensor | None = None,
        ids: Tensor | None = None,
        negative_ids: Tensor | None = None,
        *,
        query_mask: Tensor | None = None,
        document_mask: Tensor | None = None,
        negative_mask: Tensor | None = None,
    ) -> Any:
        """The global loss for this rank's pairs and hard negatives. Every rank must call this."""
        return maxsim_loss(
            queries,
            documents,
            self._logit_scale(),
            query_mask=query_mask,
            document_mask=document_mask,
            negatives=negatives,
            negative_mask=negative_mask,
            ids=ids,
            negative_ids=negative_ids,
            normalize=self.normalize,
            return_stats=self.return_stats,
            group=self.group,
        )
