"""The oracle: the losses as plain, dense code in one process."""

import torch
import torch.nn.functional as F


def dense_info_nce_loss(
    queries,
    documents,
    logit_scale,
    negatives=None,
    ids=None,
    negative_ids=None,
    label_smoothing=0.0,
    normalize=True,
):
    candidates = documents if negatives is None else torch.cat([documents, negatives])
    logits = _logits(queries, candidates, logit_scale, normalize)
    if ids is None:
        return F.cross_entropy(logits, torch.arange(len(queries)), label_smoothing=label_smoothing)
    known = ids if negative_ids is None else torch.cat([ids, negative_ids])
    total = 0
    for row, scores in enumerate(logits):
        others = scores[: len(known)][known != ids[row]]
        visible = torch.cat([scores[row : row + 1], others, scores[len(known) :]])
        total += F.cross_entropy(visible, torch.tensor(0), label_smoothing=label_smoothing)
    return total / len(queries)


def dense_clip_loss(a, b, logit_scale, ids=None, **options):
    directions = (a, b), (b, a)
    return sum(dense_info_nce_loss(*xy, logit_scale, ids=ids, **options) for xy in directions) / 2


def dense_siglip_loss(a, b, logit_scale, logit_bias, ids=None, normalize=True):
    is_positive = torch.eye(len(a), dtype=torch.bool)
    logits = _logits(a, b, logit_scale, normalize) + logit_bias
    terms = -F.logsigmoid(logits.where(is_positive, -logits))
    return (terms if ids is None else terms[is_positive | (ids[:, None] != ids)]).sum() / len(a)


def dense_supcon_loss(features, labels, logit_scale, normalize=True):
    logits = _logits(features, features, logit_scale, normalize)
    terms = []
    for row, scores in enumerate(logits):
        others = torch.arange(len(features)) != row
        if (positives := labels[others] == labels[row]).any():
            terms.append(-scores[others].log_softmax(0)[positives].mean())
    return torch.stack(terms).mean() if terms else 0 * logits.sum()


def dense_nt_xent_loss(view1, view2, logit_scale, normalize=True):
    samples = torch.arange(len(view1)).repeat(2)
    return dense_supcon_loss(torch.cat([view1, view2]), samples, logit_scale, normalize)


def _logits(rows, columns, scale, normalize):
    if normalize:
        rows, columns = F.normalize(rows), F.normalize(columns)
    return scale * rows @ columns.T
