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
    query_ids=None,
    shared_negatives=None,
    in_batch=True,
    directions=("query_to_doc",),
    partition_mode="joint",
    false_negative_margin=None,
    guide=None,
    return_stats=False,
    weights=None,
    log_q=None,
    negative_log_q=None,
    shared_log_q=None,
):
    rows, none = torch.arange(len(queries)), documents[:0]
    mined = none if negatives is None else negatives.flatten(0, -2)
    shared = none if shared_negatives is None else shared_negatives.detach()

    def similarities(queries, documents, *others, normalize):
        """Each pair's own, and those of each direction."""
        sides = {"query": queries, "doc": documents}
        columns = {"query": queries, "doc": torch.cat([documents, *others])}
        by_direction = {
            f"{x}_to_{y}": _logits(sides[x], columns[y], 1, normalize) for x in sides for y in sides
        }
        return by_direction["query_to_doc"].diagonal()[:, None], by_direction

    positives, scores = similarities(queries, documents, mined, shared, normalize=normalize)
    own, judged = positives, scores
    if guide is not None:
        own, judged = similarities(*(x.flatten(0, -2) for x in guide), normalize=True)
        false_negative_margin = false_negative_margin or 0

    is_other_pair = rows[:, None] != rows
    for each in (ids, query_ids):
        if each is not None:
            is_other_pair &= each[:, None] != each
    sees_mined = torch.ones(len(rows), len(mined), dtype=torch.bool)
    if negative_ids is not None:
        sees_mined = ids[:, None] != negative_ids.flatten()
    is_grouped = negatives is not None and negatives.ndim == 3
    owners = rows.repeat_interleave(negatives.shape[1]) if is_grouped else torch.tensor(-1)
    sees_shared = torch.ones(len(rows), len(shared), dtype=torch.bool)
    visible = {
        "query_to_doc": [is_other_pair & in_batch, sees_mined, sees_shared],
        "doc_to_doc": [
            is_other_pair & in_batch,
            sees_mined & (rows[:, None] != owners),
            sees_shared,
        ],
        "query_to_query": [is_other_pair],
        "doc_to_query": [is_other_pair],
    }
    visible = {name: torch.cat(parts, 1) for name, parts in visible.items()}
    if false_negative_margin is not None:
        visible = {k: v & (judged[k] <= own + false_negative_margin) for k, v in visible.items()}

    positives = logit_scale * positives
    scores = {name: logit_scale * each for name, each in scores.items()}
    if log_q is not None:
        every = [x.flatten() for x in (log_q, negative_log_q, shared_log_q) if x is not None]
        positives = positives - log_q[:, None]
        scores = {name: scores[name] - torch.cat(every) for name in directions}

    terms, right = [], torch.ones(len(rows), dtype=torch.bool)
    for row in rows:
        for group in [directions] if partition_mode == "joint" else [[x] for x in directions]:
            rivals = torch.cat([scores[name][row][visible[name][row]] for name in group])
            copies = [positives[row] for name in group if name in ("query_to_doc", "doc_to_query")]
            logits = torch.cat([*copies, rivals])
            terms.append(F.cross_entropy(logits, torch.tensor(0), label_smoothing=label_smoothing))
            right[row] &= (rivals < positives[row]).all()
    terms = torch.stack(terms).view(len(rows), -1).mean(1)
    shares = torch.ones_like(terms) if weights is None else weights
    shares = shares / (shares.sum() or 1)
    loss = terms @ shares
    return (loss, {"accuracy": shares[right].sum()}) if return_stats else loss


def dense_clip_loss(a, b, logit_scale, ids=None, return_stats=False, **options):
    (forth, stats), (back, reverse) = (
        dense_info_nce_loss(*sides, logit_scale, ids=ids, return_stats=True, **options)
        for sides in ((a, b), (b, a))
    )
    loss = (forth + back) / 2
    return (loss, stats | {"reverse_accuracy": reverse["accuracy"]}) if return_stats else loss


def dense_distillation_loss(
    a,
    b,
    logit_scale,
    teacher_a,
    teacher_b,
    teacher_logit_scale,
    both_directions=True,
    normalize=True,
):
    student = _logits(a, b, logit_scale, normalize)
    teacher = _logits(teacher_a, teacher_b, teacher_logit_scale, normalize).detach()
    forth = F.cross_entropy(student, teacher.softmax(1))
    back = F.cross_entropy(student.T, teacher.T.softmax(1))
    return (forth + back) / 2 if both_directions else forth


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
