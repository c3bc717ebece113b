"""The dense baselines of the benchmarks. They need no peer installed, and equal batches."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def local_clip_loss(a, b, scale):
    """The work of open_clip's fastest exact mode, ``local_loss=True, gather_with_grad=True``.

    Each rank scores its own rows of either side against all rows of the other.
    """
    a, b = F.normalize(a), F.normalize(b)
    first = dist.get_rank() * len(a) if dist.is_initialized() else 0
    targets = torch.arange(first, first + len(a), device=a.device)
    one_way = F.cross_entropy((scale * a) @ all_rows(b).T, targets)
    return (one_way + F.cross_entropy((scale * b) @ all_rows(a).T, targets)) / 2


def local_siglip_loss(a, b, scale, bias):
    """This rank's rows against all columns."""
    logits = (scale * F.normalize(a)) @ all_rows(F.normalize(b)).T + bias
    first = dist.get_rank() * len(a) if dist.is_initialized() else 0
    return (F.softplus(logits).sum() - logits.diagonal(first).sum()) / len(a)


def local_masked_loss(queries, documents, negatives, scale, margin):
    """InfoNCE with "query_to_doc", "query_to_query" and "doc_to_doc", and one hard negative each.

    This rank's rows against all columns, less those that beat the row's positive by the margin.
    """
    queries, documents, negatives = map(F.normalize, (queries, documents, negatives))
    every_query, candidates = all_rows(queries), torch.cat([*map(all_rows, (documents, negatives))])
    first, batch = dist.get_rank() * len(queries) if dist.is_initialized() else 0, len(every_query)
    against_candidates = (scale * queries) @ candidates.T, (scale * documents) @ candidates.T
    logits = torch.cat([*against_candidates, (scale * queries) @ every_query.T], 1)
    is_hidden = logits > logits.diagonal(first)[:, None] + scale * margin
    for start in range(first + 2 * batch, 5 * batch, batch):  # a pair's own three vectors
        is_hidden.diagonal(start).fill_(True)
    targets = torch.arange(first, first + len(queries), device=queries.device)
    return F.cross_entropy(logits.masked_fill_(is_hidden, -torch.inf), targets)


def local_maxsim_loss(queries, documents, scale, *, query_mask, document_mask):
    """The work of sentence-transformers' loss: this rank's queries against all documents."""
    queries, documents = F.normalize(queries, dim=2), F.normalize(documents, dim=2)
    documents = all_rows(documents.flatten(1)).unflatten(1, documents.shape[1:])
    products = torch.einsum("nqd,mtd->nmqt", queries, documents)
    products.masked_fill_(~all_rows(document_mask)[:, None], torch.finfo(products.dtype).min)
    scores = (products.max(3).values.float() * query_mask[:, None]).sum(2)
    first = dist.get_rank() * len(queries) if dist.is_initialized() else 0
    targets = torch.arange(first, first + len(queries), device=queries.device)
    return F.cross_entropy(scale * scores, targets)


def all_rows(own):
    return _AllGather.apply(own) if dist.is_initialized() and dist.get_world_size() > 1 else own


class _AllGather(torch.autograd.Function):
    """One collective each way. torch 2.13 renamed both."""

    @staticmethod
    def forward(ctx, own):
        rows = own.new_empty(dist.get_world_size() * len(own), own.shape[1])
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(rows, own.contiguous())
        return rows

    @staticmethod
    def backward(ctx, gradient):
        own = gradient.new_empty(len(gradient) // dist.get_world_size(), gradient.shape[1])
        reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        reduce_scatter(own, gradient.contiguous())
        return own
