import math
import pickle

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_gather.losses import CLIPLoss, InfoNCELoss, NTXentLoss, SigLIPLoss, SupConLoss
from tests.checks import assert_close, own_rows
from tests.losses import dense
from tests.losses.dense import dense_clip_loss
from tests.trainers import make_trainer

ORACLES = {
    CLIPLoss: dense.dense_clip_loss,
    SigLIPLoss: dense.dense_siglip_loss,
    InfoNCELoss: dense.dense_info_nce_loss,
    NTXentLoss: dense.dense_nt_xent_loss,
    SupConLoss: dense.dense_supcon_loss,
}
every_module = pytest.mark.parametrize("kind", ORACLES)


class Towers(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(4, 3)
        self.loss = kind(learn_temperature=True)

    def forward(self, x):
        return self.loss(*self.encode(x))

    def encode(self, x):
        left, right = self.left(x[:, 0]), self.right(x[:, 1])
        if isinstance(self.loss, SupConLoss):
            return left + right, (x[:, 0, 0] > 0).long()
        return left, right

    def densely(self, x):
        bias = [self.loss.logit_bias] if isinstance(self.loss, SigLIPLoss) else []
        return ORACLES[type(self.loss)](*self.encode(x), self.loss.log_scale.exp(), *bias)


def accumulate_under_ddp(model, first, second):
    wrapped = DistributedDataParallel(model)
    with wrapped.no_sync():
        wrapped(own_rows(first, (6, 4, 2))).backward()
    wrapped(own_rows(second, (9, 0, 3))).backward()
    return [parameter.grad for parameter in model.parameters()]


@every_module
def test_ddp_gives_every_parameter_the_gradient_of_one_process(ranks, kind):
    model = Towers(kind).double()
    batches = torch.randn(2, 12, 2, 4, dtype=torch.float64)
    expected = torch.autograd.grad(sum(map(model.densely, batches)), list(model.parameters()))
    assert_close(ranks.run(accumulate_under_ddp, model, *batches), [expected] * 3)


@every_module
@pytest.mark.parametrize("learn", [True, False])
def test_the_stored_state_is_the_same_learned_or_not(kind, learn):
    loss = pickle.loads(pickle.dumps(kind(0.5, learn_temperature=learn)))
    state = {"log_scale": torch.tensor(math.log(2))}
    if kind is SigLIPLoss:
        state["logit_bias"] = torch.tensor(-10.0)
    assert len(list(loss.parameters())) == learn * len(state)
    assert_close(dict(loss.state_dict()), state)
    loss.load_state_dict(state | {"log_scale": torch.tensor(math.log(4))})
    assert loss.temperature.item() == pytest.approx(0.25)


def test_the_defaults():
    modules = [kind() for kind in ORACLES]
    assert [x.temperature.item() for x in modules] == pytest.approx([0.07, 0.1, 0.05, 0.1, 0.1])
    assert [len(list(x.parameters())) for x in modules] == [1, 2, 0, 0, 0]


def test_a_learned_scale_is_bounded_and_can_come_back():
    loss, (a, b) = CLIPLoss(max_logit_scale=20.0), torch.randn(2, 8, 3)
    loss.load_state_dict({"log_scale": torch.tensor(9.0)})
    assert loss.temperature.item() == pytest.approx(1 / 20)
    value = loss(a, b)
    assert_close(value, dense_clip_loss(a, b, 20.0), 1e-5)
    value.backward()
    torch.optim.SGD(loss.parameters(), lr=0.01).step()
    assert loss.temperature > 1.01 / 20


class Paired(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.loss = SigLIPLoss()

    def training_step(self, batch):
        return self.loss(*batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def test_a_temperature_learns_in_bfloat16_as_in_float32():
    batches = torch.randn(5, 2, 8, 4).bfloat16().float()
    states = []
    for precision in ("32-true", "bf16-true"):
        trainer = make_trainer("auto", precision=precision)
        with trainer.init_module():
            model = Paired()
        trainer.fit(model, torch.utils.data.DataLoader(batches, None))
        states.append(model.state_dict())
    assert_close(*states)
    assert states[1]["loss.log_scale"] != SigLIPLoss().log_scale
    assert model.half().double().loss.log_scale.dtype == torch.float64


def test_a_fixed_scale_is_not_bounded():
    loss, (a, b) = CLIPLoss(0.001, learn_temperature=False), torch.randn(2, 8, 3)
    assert_close(loss(a, b), dense_clip_loss(a, b, 1000.0), 1e-5)
    with pytest.warns(UserWarning, match="starts at 0.01"):
        CLIPLoss(0.001)


def test_options_reach_the_functions():
    (a, b, negatives), ids = torch.randn(3, 6, 3), torch.tensor([0, 1, 1, 2, 0, 3])
    options = {"label_smoothing": 0.2, "normalize": False}
    expected = dense_clip_loss(a, b, 2.0, ids, **options)
    assert_close(CLIPLoss(0.5, **options)(a, b, ids), expected, 1e-5)
    expected = dense.dense_info_nce_loss(a, b, 2.0, negatives, ids, ids.flip(0), **options)
    assert_close(InfoNCELoss(0.5, **options)(a, b, negatives, ids, ids.flip(0)), expected, 1e-5)
    expected = dense.dense_siglip_loss(a, b, 2.0, -1.0, ids, normalize=False)
    assert_close(SigLIPLoss(0.5, bias=-1, normalize=False)(a, b, ids), expected, 1e-5)


@pytest.mark.parametrize(
    ("kind", "bad"),
    [
        (CLIPLoss, {"temperature": 0}),
        (NTXentLoss, {"temperature": math.nan}),
        (CLIPLoss, {"max_logit_scale": -1}),
        (SupConLoss, {"impl": ""}),
        (InfoNCELoss, {"label_smoothing": -0.1}),
        (SigLIPLoss, {"bias": math.inf}),
    ],
)
def test_bad_settings_are_named(kind, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        kind(**bad)


@every_module
def test_a_module_made_on_the_meta_device_can_be_initialised(kind):
    with torch.device("meta"):
        loss = kind()
    loss.to_empty(device="cpu").reset_parameters()
    assert_close(loss.state_dict(), kind().state_dict())
