"""MaxSim as its definition reads, and batches to compare on."""

import contextlib
import math
from unittest import mock

import torch
import torch.nn.functional as F

from lightning_gather._similarity import _maxsim
from lightning_gather.losses._maxsim import _documents, _scoring

MASKS = {"queries": "query_mask", "documents": "document_mask", "negatives": "negative_mask"}


def dense_scores(queries, documents, query_mask, document_mask, normalize=True):
    queries, documents = (
        x.where(mask[..., None], 1)
        for x, mask in ((queries, query_mask), (documents, document_mask))
    )
    if normalize:
        queries, documents = F.normalize(queries, dim=2), F.normalize(documents, dim=2)
    products = torch.einsum("nqd,mtd->nmqt", queries, documents)
    maxima = products.masked_fill(~document_mask[:, None], -math.inf).amax(3)
    return maxima.where(query_mask[:, None], 0).sum(2).where(document_mask.any(1), -math.inf)


def dense_loss(logit_scale, normalize=True, ids=None, negative_ids=None, **given):
    """The loss and the accuracy."""
    queries, query_mask, scores, keys = given["queries"], given["query_mask"], [], []
    for name, each in (("documents", ids), ("negatives", negative_ids)):
        if name in given:
            mask = given[MASKS[name]]
            scores.append(dense_scores(queries, given[name], query_mask, mask, normalize))
            keys.append(torch.full((len(mask),), -1) if each is None else each)
    scores = torch.cat(scores, 1)
    is_own = torch.eye(*scores.shape, dtype=torch.bool)
    is_hidden = scores == -math.inf
    if ids is not None:
        is_hidden = is_hidden | (ids[:, None] == torch.cat(keys)) & ~is_own
    logits = (scores.masked_fill(is_hidden, 0) * logit_scale).masked_fill(is_hidden, -math.inf)
    (pairs,) = torch.where(query_mask.any(1) & given["document_mask"].any(1))
    is_right = logits.diagonal() > logits.masked_fill(is_own, -math.inf).amax(1)
    count = max(1, len(pairs))
    loss = F.cross_entropy(logits[pairs], pairs, reduction="sum") / count
    return loss, {"accuracy": is_right[pairs].sum(dtype=loss.dtype) / count}


def texts(rows, length, width, empty=0.15):
    """Tokens and their mask, which has gaps and rows with no token. The padding is NaN."""
    mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    mask &= (torch.rand(rows, length) > 0.2) & (torch.rand(rows, 1) >= empty)
    tokens = torch.randn(rows, length, width, dtype=torch.float64)
    return tokens.where(mask[..., None], math.nan), mask


def make_batch(pairs, negatives=0, ids=False, width=6, **options):
    batch = {"logit_scale": torch.tensor(1.7, dtype=torch.float64), **options}
    for name, rows, length in (
        ("queries", pairs, 4),
        ("documents", pairs, 7),
        ("negatives", negatives, 9),
    ):
        if rows or name != "negatives":
            batch[name], batch[MASKS[name]] = texts(rows, length, width)
    if ids:
        batch["ids"] = torch.randint(pairs + 1, (pairs,))
    if ids and negatives:
        batch["negative_ids"] = torch.randint(pairs + 1, (negatives,))
    return batch


def part_of(batch, rank, split, negative_split):
    """A rank's rows, padded only as far as they need."""
    own = dict(batch)
    for name, value in batch.items():
        if torch.is_tensor(value) and value.ndim:
            own[name] = value.split(list(negative_split if "negative" in name else split))[rank]
    for name in MASKS.keys() & own.keys():
        length = max((own[MASKS[name]].any(0).nonzero()[:, 0] + 1).tolist(), default=0)
        own[name], own[MASKS[name]] = own[name][:, :length], own[MASKS[name]][:, :length]
    return own


def results_of(loss, batch, frozen=()):
    """The loss, the accuracy and the gradients, by name."""
    leaves = {
        name: value.detach().clone().requires_grad_()
        for name, value in batch.items()
        if torch.is_tensor(value) and value.is_floating_point() and name not in frozen
    }
    value, stats = loss(**batch | leaves)
    value.backward()
    return {"loss": value.detach(), **stats} | {name: x.grad for name, x in leaves.items()}


def expected_on(rank, batch, split, negative_split, frozen=()):
    """One process's results, with the gradients that DDP's average needs from ``rank``."""
    whole = results_of(dense_loss, batch, frozen)
    own = part_of(batch | whole, rank, split, negative_split)
    return {name: own[name] * len(split) if name in MASKS else whole[name] for name in whole}


@contextlib.contextmanager
def small_blocks():
    """Make a small loss span several blocks of queries, groups of documents and tiles."""
    limits = _documents._Limits(120, 64)
    with (
        mock.patch.multiple(_scoring, _CPU_BLOCK=(11, 99), _ACCELERATOR_BLOCK=(11, 99)),
        mock.patch.multiple(_documents, _CPU_LIMITS=limits, _ACCELERATOR_LIMITS=limits),
        mock.patch.multiple(_maxsim, _CPU_TILE=1, _ACCELERATOR_TILE=1, _STRIP_MULTIPLE=4),
    ):
        yield
