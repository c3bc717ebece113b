"""Each part on NCCL: ``pytest -m gpu``. The same code runs on gloo, so that it cannot rot."""

import copy
import functools

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.utils.data import DataLoader

from lightning_gather import GatherMismatchError, TensorBucket, all_gather, compat, gather, losses
from lightning_gather.callbacks import GatherOutputs
from lightning_gather.metrics import EmbeddingRetrieval, KNNAccuracy, fuse_sync
from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import assert_close, assert_same, error_of, own_rows
from tests.losses import dense
from tests.ranks import GROUP_TIMEOUT
from tests.trainers import LiveRanks


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def run(request, ranks):
    """Runs a task on two ranks, or on one if they cannot share the only GPU."""
    on_two = functools.partial(ranks.run, world=2, world_backend=request.param)
    if request.param == "nccl" and torch.cuda.device_count() == 1:
        try:
            on_two(add_up_ranks)
        except (AssertionError, EOFError) as error:
            print(f"Two ranks cannot share this GPU, so the tests run on one: {error}")
            return functools.partial(on_two, world=1)
    return on_two


def own_device():
    return compat.get_dist_device()


def add_up_ranks():
    dist.all_reduce(torch.ones(1, device=own_device()))


def splits(rows):
    return [(rows,)] if dist.get_world_size() == 1 else [(rows // 2,) * 2, (rows - 3, 3), (0, rows)]


def check_collectives():
    device, size = own_device(), dist.get_world_size()
    torch.manual_seed(0)
    for rows in (8, 4096):
        whole = {
            "device": torch.randn(rows, 300).bfloat16(),
            "short": torch.arange(rows, dtype=torch.int16),
            "host": torch.randn(rows, 2),
            "array": np.arange(rows),
            "names": [str(row) for row in range(rows)],
        }
        for split in splits(rows):
            own = {key: own_rows(column, split) for key, column in whole.items()}
            own |= {key: own[key].to(device) for key in ("device", "short")}
            own["device"] = own["device"].detach().requires_grad_()
            for result in (all_gather(own), all_gather(own, chunk_bytes=2**19), gather(own)):
                if result is not None:
                    assert (result["device"].device, result["host"].is_cpu) == (device, True)
                    assert_same(result, whole)
            all_gather(own)["device"].sum().backward()
            assert (own["device"].grad == size).all()
    ones = torch.ones(4, device=device, requires_grad=True)
    step = torch.compile(all_gather, fullgraph=True, backend="aot_eager")
    step(ones, equal_sizes=True).sum().backward()
    assert ones.grad.tolist() == [size] * 4
    bucket, target = TensorBucket(4), torch.zeros(size, 4, device=device)
    bucket.add_to_bucket(ones, write_back_tensor=target)
    bucket.all_gather()
    assert target.all()
    if size > 1:
        unlike = torch.ones(1, 1 + dist.get_rank(), device=device)
        assert isinstance(error_of(all_gather, unlike), GatherMismatchError)


def test_collectives(run):
    run(check_collectives)


def check_losses(impl, dtype, tolerance):
    device, size = own_device(), dist.get_world_size()
    torch.manual_seed(0)
    a, b = (torch.randn(40, 24).to(dtype).double().requires_grad_() for _ in "ab")
    ids = torch.randint(25, (40,))
    arguments = {
        "clip_loss": lambda a, b, ids: ((a, b, 20.0), {"ids": ids, "label_smoothing": 0.1}),
        "siglip_loss": lambda a, b, ids: ((a, b, 10.0, -5.0), {"ids": ids}),
        "info_nce_loss": lambda a, b, ids: ((a, b, 20.0), {"negatives": -b}),
        "nt_xent_loss": lambda a, b, ids: ((a, b, 10.0), {}),
        "supcon_loss": lambda a, b, ids: ((a, ids, 10.0), {}),
    }
    for name, arguments_of in arguments.items():
        args, kwargs = arguments_of(a, b, ids)
        expected = getattr(dense, f"dense_{name}")(*args, **kwargs)
        (gradient,) = torch.autograd.grad(expected, a)
        for split in splits(40):
            own = [own_rows(x.detach(), split).to(device, dtype).requires_grad_() for x in (a, b)]
            args, kwargs = arguments_of(*own, own_rows(ids, split).to(device))
            loss = getattr(losses, name)(*args, **kwargs, impl=impl)
            loss.backward()
            assert_close(loss.cpu().double(), expected, tolerance)
            error = own[0].grad.cpu() / size - own_rows(gradient, split)
            assert error.norm() <= tolerance * gradient.norm(), (name, split)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_losses(run, dtype, tolerance):
    run(check_losses, "torch", dtype, tolerance)
    if run.keywords["world_backend"] == "nccl":
        run(check_losses, "triton", dtype, tolerance)


def check_metrics():
    torch.manual_seed(0)
    x, labels = torch.randn(40, 8), torch.randint(2, (40,))
    cases = [
        (torchmetrics.AUROC("binary"), (x[:, 0].sigmoid(), labels)),
        (torchmetrics.AUROC("binary", compute_on_cpu=True), (x[:, 0].sigmoid(), labels)),
        (EmbeddingRetrieval(), (x, x + torch.randn(40, 8))),
        (KNNAccuracy(k=3), (x, labels)),
    ]
    for metric, columns in cases:
        alone = copy.deepcopy(metric)
        alone.distributed_available_fn = lambda: False
        alone.update(*columns)
        for split in splits(40):
            fused = fuse_sync(copy.deepcopy(metric)).to(own_device())
            if split[dist.get_rank()]:
                fused.update(*(own_rows(column, split).to(own_device()) for column in columns))
            torch.testing.assert_close(fused.compute(), alone.compute(), check_device=False)


def test_metrics(run):
    run(check_metrics)


class Pairs(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.loss = torch.nn.Linear(4, 4), losses.CLIPLoss()
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, x):
        return self.loss(losses.chunked_forward(self.encoder, x, chunk_size=2), x.flip(1))

    def test_step(self, x):
        self.mean.update(x)
        self.log("mean", self.mean)
        return self.encoder(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class OneRankANode(LiveRanks):
    """Lets two ranks name the same GPU."""

    def local_rank(self):
        return 0

    def node_rank(self):
        return dist.get_rank()


def fit_and_test(x):
    outputs, model, size = GatherOutputs("test"), Pairs(), compat.get_world_size()
    options = {"callbacks": [outputs], "precision": "64-true", "accelerator": "cpu"}
    if dist.is_initialized():
        device = own_device()
        options |= {"accelerator": device.type, "devices": [device.index] if device.index else 1}
        options |= {"num_nodes": size, "plugins": OneRankANode()}
        options |= {"strategy": GatherDDPStrategy(timeout=GROUP_TIMEOUT)}
    trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, **options)
    trainer.fit(model, DataLoader(x[:8], 8 // size))
    (scores,) = trainer.test(model, DataLoader(x, 2), verbose=False)
    if trainer.strategy.root_device.type == "cuda":
        used = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
        assert list(used) == [own_device().index]
    return outputs.result("test"), scores["mean"], model.loss.temperature.cpu()


def test_a_trainer(run):
    x = torch.randn(9, 4, dtype=torch.float64)
    expected = fit_and_test(x)
    for result in run(fit_and_test, x):
        assert_close(result, expected, 1e-6)
