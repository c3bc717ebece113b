import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_gather import losses
from tests.accelerator.pool import device_trainer


class Pairs(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.loss = torch.nn.Linear(4, 4), losses.CLIPLoss()

    def training_step(self, x):
        return self.loss(self.encoder(x), x.flip(1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(precision):
    model = Pairs()
    device_trainer(precision=precision).fit(model, DataLoader(torch.randn(12, 4), 3))
    return model.encoder.weight.cpu()


def test_the_ranks_train_one_model(simulated):
    for precision in ("32-true", "bf16-mixed"):
        assert torch.equal(*simulated.run(fit, precision, setup="alone"))
    simulated.run(fit, "32-true", setup="mps")
