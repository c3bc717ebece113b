"""The recipes of docs/own-loss.md on uneven ranks, against dense float64 code in one process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.checks import assert_close, own_rows
from tests.test_docs import ROOT, code_of

SPLIT = 5, 0, 3
LENGTHS = torch.tensor([2, 1, 3, 3, 2, 5, 1, 4])  # so the ranks pad to 3, 1 and 5 tokens


def dense_margin_softmax(x, _):
    cosines = F.normalize(x[:, 0]) @ F.normalize(x[:, 1]).T
    return F.cross_entropy(20 * (cosines - 0.2 * torch.eye(len(x), dtype=x.dtype)), arange(x))


def arange(x):
    return torch.arange(len(x))


def tokens(x, lengths):
    longest = max(lengths.tolist(), default=1)
    return x[:, :longest], torch.arange(longest) < lengths[:, None]


def labelled(x, lengths):
    x, is_token = tokens(x, lengths)
    return x, torch.where(is_token, lengths[:, None], -100)


def two_views(x):
    return x[:, 0], x[:, 1]


def crops(x):
    return [view / 4 for view in x.unbind(1)[:2]], [view / 4 for view in x.unbind(1)]


def recipes(page):
    """By name, the page's loss of a rank's rows, and the dense loss of all rows."""

    def of_lightly(name, recipe, views, *arguments, **options):
        def make():
            return page[name](*arguments).double()

        return (
            lambda x, _: page[recipe](make(), *views(x), **options),
            lambda x, _: make()(*views(x), **options),
        )

    return {
        "margin": (lambda x, _: page["margin_softmax"](*two_views(x)), dense_margin_softmax),
        "tokens": (
            lambda x, n: page["token_loss"](*labelled(x, n)),
            lambda x, n: F.cross_entropy(x.transpose(1, 2), labelled(x, n)[1]),
        ),
        "VICReg": of_lightly("VICRegLoss", "two_view_loss", two_views),
        "Barlow Twins": of_lightly("BarlowTwinsLoss", "two_view_loss", two_views),
        "SwAV": of_lightly("SwaVLoss", "multi_crop_loss", crops),
        "DINO": of_lightly("DINOLoss", "multi_crop_loss", crops, 6, epoch=0),
    }


def compare_with_one_process():
    page = {}
    exec(code_of(ROOT / "docs" / "own-loss.md"), page)
    generator = torch.Generator().manual_seed(0)
    data = torch.randn(sum(SPLIT), 5, 4, dtype=torch.float64, generator=generator)
    weight = torch.randn(4, 6, dtype=torch.float64, generator=generator, requires_grad=True)
    for on_a_rank, dense in recipes(page).values():
        loss = on_a_rank(own_rows(data, SPLIT) @ weight, own_rows(LENGTHS, SPLIT))
        (gradient,) = torch.autograd.grad(loss, weight)
        dist.all_reduce(gradient := gradient.contiguous() / len(SPLIT))
        expected = dense(data @ weight, LENGTHS)
        assert_close((loss, gradient), (expected, *torch.autograd.grad(expected, weight)))
    return list(recipes(page))


def test_every_recipe_gives_one_process_value_and_gradient(ranks):
    pytest.importorskip("lightly")
    assert [len(names) for names in ranks.run(compare_with_one_process)] == [6] * 3
