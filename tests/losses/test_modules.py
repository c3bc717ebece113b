import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_gather.losses import CLIPLoss
from tests.checks import assert_close, own_rows
from tests.losses.dense import dense_clip_loss


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.loss = nn.Linear(4, 3), nn.Linear(4, 3), CLIPLoss()

    def forward(self, x, y):
        return self.loss(self.left(x), self.right(y))


def gradients_under_ddp(model, x, y, split):
    wrapped = DistributedDataParallel(model)
    wrapped(own_rows(x, split), own_rows(y, split)).backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("split", [(6, 4, 2), (9, 0, 3)], ids=str)
def test_ddp_gives_every_parameter_the_gradient_of_one_process(ranks, split):
    model = Towers().double()
    x, y = torch.randn(2, 12, 4, dtype=torch.float64)
    dense = dense_clip_loss(model.left(x), model.right(y), model.loss.log_scale.exp())
    expected = list(torch.autograd.grad(dense, list(model.parameters())))
    assert_close(ranks.run(gradients_under_ddp, model, x, y, split), [expected] * 3)


def test_a_compiled_model():
    model, (x, y) = Towers(), torch.randn(2, 6, 4)
    expected = torch.autograd.grad(model(x, y), list(model.parameters()))
    compiled = torch.compile(model, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(x, y), list(model.parameters())), expected, 1e-5)


@pytest.mark.parametrize("learn", [True, False])
def test_the_stored_state_is_log_scale_learned_or_not(learn):
    loss = CLIPLoss(learn_temperature=learn)
    assert len(list(loss.parameters())) == learn
    assert_close(loss.state_dict(), {"log_scale": torch.tensor(math.log(1 / 0.07))})
    loss.load_state_dict({"log_scale": torch.tensor(math.log(4))})
    assert loss.temperature.item() == pytest.approx(0.25)


def test_a_learned_scale_is_bounded_and_can_come_back():
    loss, (a, b) = CLIPLoss(max_logit_scale=20.0), torch.randn(2, 8, 3)
    loss.load_state_dict({"log_scale": torch.tensor(9.0)})
    assert loss.temperature.item() == pytest.approx(1 / 20)
    value = loss(a, b)
    assert_close(value, dense_clip_loss(a, b, 20.0), 1e-5)
    value.backward()
    torch.optim.SGD(loss.parameters(), lr=0.01).step()
    assert loss.temperature > 1.01 / 20


def test_a_fixed_scale_is_not_bounded():
    loss, (a, b) = CLIPLoss(0.001, learn_temperature=False), torch.randn(2, 8, 3)
    assert_close(loss(a, b), dense_clip_loss(a, b, 1000.0), 1e-5)
    with pytest.warns(UserWarning, match="starts at 0.01"):
        CLIPLoss(0.001)


def test_options_reach_the_function():
    (a, b), ids = torch.randn(2, 6, 3), torch.tensor([0, 1, 1, 2, 0, 3])
    options = {"label_smoothing": 0.2, "normalize": False}
    expected = dense_clip_loss(a, b, 2.0, ids, **options)
    assert_close(CLIPLoss(0.5, **options)(a, b, ids), expected, 1e-5)


@pytest.mark.parametrize(
    "bad", [{"temperature": 0}, {"temperature": math.nan}, {"max_logit_scale": -1}, {"impl": ""}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        CLIPLoss(**bad)
