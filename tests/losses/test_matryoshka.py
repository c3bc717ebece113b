import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_gather.losses import (
    CLIPLoss,
    InfoNCELoss,
    MatryoshkaLoss,
    NTXentLoss,
    SigLIPLoss,
    SupConLoss,
    clip_loss,
    distillation_loss,
)
from tests.checks import assert_close, error_of, own_rows, the_same_error
from tests.losses import dense

SPLIT, DIMS, WEIGHTS = (5, 0, 3), (2, 6, 4), (0.5, 1, 2)
IDS = torch.tensor([0, 1, 1, 2, 3, 0, 4, 5])


def call(loss, x, ids):
    """``x`` is ``(n, 4, width)``: two sides and two hard negatives."""
    kind = type(loss.loss)
    if kind is InfoNCELoss:
        return loss(x[:, 0], documents=x[:, 1], negatives=x[:, 2:], ids=ids)
    if kind is SupConLoss:
        return loss(x[:, :2], labels=ids)
    return loss(x[:, 0], x[:, 1], *([] if kind is NTXentLoss else [ids]))


def call_densely(loss, x):
    a, b, scale = x[:, 0], x[:, 1], loss.log_scale.exp()
    return {
        CLIPLoss: lambda: dense.dense_clip_loss(a, b, scale, IDS),
        SigLIPLoss: lambda: dense.dense_siglip_loss(a, b, scale, loss.logit_bias, IDS),
        InfoNCELoss: lambda: dense.dense_info_nce_loss(a, b, scale, x[:, 2:].flatten(0, 1), IDS),
        NTXentLoss: lambda: dense.dense_nt_xent_loss(a, b, scale),
        SupConLoss: lambda: dense.dense_supcon_loss(torch.cat([a, b]), IDS.repeat(2), scale),
    }[type(loss)]()


def averaged_over_ranks(loss, encoder, x):
    value = call(loss, encoder(own_rows(x, SPLIT)), own_rows(IDS, SPLIT))
    gradients = torch.autograd.grad(value, [encoder.weight, *loss.parameters()])
    for gradient in gradients:
        dist.all_reduce(gradient.div_(len(SPLIT)))
    return value.detach(), gradients


@pytest.mark.parametrize("kind", [CLIPLoss, SigLIPLoss, InfoNCELoss, NTXentLoss, SupConLoss])
def test_it_is_the_weighted_sum_of_dense_losses(ranks, kind):
    loss = MatryoshkaLoss(kind(learn_temperature=True), DIMS, WEIGHTS).double()
    encoder, x = nn.Linear(3, 6).double(), torch.randn(8, 4, 3, dtype=torch.float64)
    terms = [call_densely(loss.loss, encoder(x)[..., :dim]) for dim in DIMS]
    value = sum(weight * term for weight, term in zip(WEIGHTS, terms, strict=True))
    expected = value, torch.autograd.grad(value, [encoder.weight, *loss.parameters()])
    assert_close(ranks.run(averaged_over_ranks, loss, encoder, x), [expected] * 3)


class Distilling(nn.Module):
    def forward(self, student, teacher_rows, *more):
        widths = [x.shape[-1] for x in (student, teacher_rows, *more)]
        return student.sum(), {"widths": widths}


def test_another_models_embeddings_stay_whole():
    x = torch.ones(1, 4)
    total, stats = MatryoshkaLoss(Distilling(), [1, 3])(x, x, x, x.long())
    assert total == 4
    assert stats == {"widths": [3, 4, 3, 4], "widths_3": [3, 4, 3, 4], "widths_1": [1, 4, 1, 4]}


def distill(encoder, x, teacher):
    loss = MatryoshkaLoss(distillation_loss, DIMS, WEIGHTS)
    student, teacher = encoder(own_rows(x, SPLIT)), own_rows(teacher, SPLIT)
    value = loss(*student.unbind(1), 3.0, *teacher.unbind(1), 5.0)
    (gradient,) = torch.autograd.grad(value, encoder.weight)
    dist.all_reduce(gradient.div_(len(SPLIT)))
    return value.detach(), gradient


def test_a_function_such_as_distillation_loss(ranks):
    encoder, x, teacher = (
        nn.Linear(3, 6).double(),
        torch.randn(8, 2, 3).double(),
        torch.randn(8, 2, 9).double(),
    )

    def logits(pairs, scale):
        return scale * torch.cosine_similarity(pairs[:, :1], pairs[:, 1], dim=2)

    value, targets = 0, logits(teacher, 5)
    for dim, weight in zip(DIMS, WEIGHTS, strict=True):
        own = logits(encoder(x)[..., :dim], 3)
        for pair in ((own, targets.softmax(1)), (own.T, targets.T.softmax(1))):
            value += weight * nn.functional.cross_entropy(*pair) / 2
    expected = value, *torch.autograd.grad(value, encoder.weight)
    assert_close(ranks.run(distill, encoder, x, teacher), [expected] * 3)


def test_what_is_no_embedding_stays_whole_or_is_refused():
    def widths(queries, scores, negative_log_q, margins):
        return queries.sum(), {
            "widths": [x.shape[1] for x in (queries, scores, negative_log_q, margins)]
        }

    arguments = [torch.ones(2, width) for width in (8, 8, 2, 5)]
    _, stats = MatryoshkaLoss(widths, [4, 1], keep="margins")(*arguments)
    assert stats["widths_1"] == [1, 8, 2, 5]
    with pytest.raises(ValueError, match=r"8 columns, but margins has shape \(2, 5\).* in keep"):
        MatryoshkaLoss(widths, [4, 1])(*arguments)


def call_with_narrow_embeddings(loss):
    own = torch.ones(2, 3) if dist.get_rank() == 2 else torch.empty(0)
    return error_of(MatryoshkaLoss(loss, [4, 2]), own, own)


@pytest.mark.parametrize("loss", [CLIPLoss(), functools.partial(clip_loss, logit_scale=1.0)])
def test_a_prefix_longer_than_the_embeddings_raises_on_every_rank(ranks, loss):
    message = the_same_error(ranks.run(call_with_narrow_embeddings, loss), ValueError)
    assert "prefix of 4 columns, but a has shape (2, 3)" in message


@pytest.mark.parametrize(
    "bad",
    [
        {"loss": CLIPLoss},
        {"dims": []},
        {"dims": [4, 0]},
        {"weights": [1]},
        {"weights": [1, -1]},
        {"keep": ["c"]},
    ],
    ids=str,
)
def test_bad_settings_are_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(bad))} must"):
        MatryoshkaLoss(**{"loss": CLIPLoss(), "dims": [4, 2]} | bad)
