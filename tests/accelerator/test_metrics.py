import copy

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch.utils.data import DataLoader

from lightning_gather.metrics import EmbeddingRetrieval, GatherMetric, KNNAccuracy, fuse_sync
from tests.accelerator.checks import assert_near, on_device, own_part, splits, waits_in
from tests.accelerator.pool import device_trainer, own_device


class Kept(GatherMetric):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_gather_state("items", persistent=True)
        self.add_gather_state("ids", persistent=True)
        self.add_state("total", torch.tensor(0.0), "sum", persistent=True)

    def update(self, x, ids):
        self.items.append({"x": x, "names": ["name"] * len(x)})
        self.ids.append(ids)
        self.total += x.sum()

    def compute(self):
        return self.items["x"].sum() + self.total + self.ids.sum().item()


def cases(**options):
    """Metrics, each with the keywords of an update of 24 rows."""
    x, y, labels = torch.randn(24, 8), torch.randn(24, 8), torch.randint(3, (24,))
    names, ids = [f"d{i % 20}" for i in range(24)], torch.arange(24) % 20
    pairs = {"queries": x, "documents": x + y}
    padded = torch.stack([ids, (ids + 1).where(ids < 9, -1)], 1)
    yield Kept(id_state="ids", **options), {"x": x, "ids": torch.arange(24).flip(0)}
    yield KNNAccuracy(3, **options), {"features": x, "labels": [f"c{i}" for i in labels]}
    yield KNNAccuracy(3, **options), {"features": x, "labels": labels}
    yield EmbeddingRetrieval(**options), pairs
    yield EmbeddingRetrieval(**options), pairs | {"document_ids": names}
    with_ids = pairs | {"document_ids": ids, "relevant_ids": padded}
    yield EmbeddingRetrieval(pad_id=-1, **options), with_ids
    graded = [{name: 2, "d3": 1, "absent": 1} for name in names]
    with_grades = {"document_ids": names, "relevant_ids": graded, "exclude_ids": names[::-1]}
    yield (
        EmbeddingRetrieval(measures=["ndcg", "map"], missing="count", **options),
        pairs | with_grades,
    )
    yield EmbeddingRetrieval(**options), pairs | {"document_ids": ids, "exclude_ids": ids.flip(0)}
    yield KNNAccuracy(5, temperature=0.1, **options), {"features": x, "labels": labels.tolist()}


def stock_cases():
    x, labels = torch.randn(24, 3), torch.randint(3, (24,))
    members = [kind("multiclass", num_classes=3) for kind in (tm.Accuracy, tm.F1Score, tm.AUROC)]
    yield tm.MetricCollection(members), {"preds": x.softmax(1), "target": labels}
    yield tm.PearsonCorrCoef(), {"preds": x[:, 0], "target": x.sum(1)}
    yield tm.AUROC("binary", compute_on_cpu=True), {"preds": x[:, 0], "target": labels % 2}


def on_the_cpu_alone(metric):
    metric = copy.deepcopy(metric)
    for each in metric.modules():
        each.distributed_available_fn = lambda: False
    return metric


def check_metrics(**options):
    for index, (metric, columns) in enumerate([*cases(**options), *stock_cases()]):
        expected = on_the_cpu_alone(metric)
        expected.update(**columns)
        split = (splits(24)[1:] or splits(24) * 2)[index % 2]
        fused = fuse_sync(metric).to(own_device())
        rows = own_part(range(24), split)
        for part in filter(None, (rows[:2], rows[2:])):
            fused.update(**on_device({k: v[part.start : part.stop] for k, v in columns.items()}))
        assert_near(fused.compute(), expected.compute(), 1e-4, f"case {index}")


@pytest.mark.parametrize("setup", ["side", "alone", "gloo", "single"])
def test_metrics_equal_those_of_one_cpu_process(devices, setup):
    devices.run(check_metrics, setup=setup)


def test_compute_on_cpu(devices):
    devices.run(check_metrics, setup="alone", compute_on_cpu=True)


def test_one_process_on_mps(simulated):
    simulated.run(check_metrics, setup="mps")


def check_forward():
    for metric, columns in cases():
        expected, metric = on_the_cpu_alone(metric), metric.to(own_device())
        for _ in range(2):
            assert_near(metric(**on_device(columns)), expected(**columns), 1e-4)
        assert_near(metric.compute(), expected.compute(), 1e-4)


def test_forward(devices):
    devices.run(check_forward, setup="single")


def count_waits():
    accuracy = tm.Accuracy("multiclass", num_classes=3, validate_args=False)
    stock = accuracy, {"preds": torch.randn(4, 3), "target": torch.arange(4) % 3}
    counts = []
    for metric, columns in [*cases(), stock]:
        metric, columns = fuse_sync(metric).to(own_device()), on_device(columns)
        counts.append(waits_in(lambda m=metric, c=columns: m.update(**c)))
    return counts


def test_an_update_never_waits(devices):
    (counts,) = devices.run(count_waits, setup="single")
    assert not any(counts), counts


def check_items_from_two_devices():
    x, ids = torch.ones(2, 2), torch.arange(2)
    moved, loaded, saved = Kept().to(own_device()), Kept().to(own_device()), Kept()
    moved.update(on_device(x), ids)
    moved.to(own_device())  # as self.log does
    moved.update(on_device(x), ids)
    saved.update(x, ids)
    loaded.load_state_dict(saved.state_dict())
    loaded.update(*on_device((x, ids)))
    assert moved.compute() == loaded.compute() == 18
    retrieval = EmbeddingRetrieval(top_k=1).to(own_device())
    retrieval.update(documents=torch.eye(3), document_ids=[0, 1, 2])
    retrieval.update(on_device(torch.eye(3)), relevant_ids=[0, 1, 2])
    assert retrieval.compute()["mrr@1"] == 1


def test_items_from_the_cpu_join_those_from_the_device(devices):
    devices.run(check_items_from_two_devices, setup="single")


def join_ranks_on_two_devices(rows):
    metric, ids = Kept().to(own_device()), torch.ones(rows, dtype=torch.int64)
    metric.update(on_device(torch.zeros(rows, 1)), on_device(ids) if dist.get_rank() else ids)
    with metric.sync_context():
        assert metric.ids.device == own_device()
        return metric.ids.sum().item() / dist.get_world_size()


@pytest.mark.parametrize("setup", ["side", "alone", "gloo"])
def test_one_ranks_items_from_the_cpu_join_anothers_from_the_device(simulated, setup):
    for rows in (2, 400_000):  # in the header, and after it
        assert simulated.run(join_ranks_on_two_devices, rows, setup=setup) == [rows] * 2


class LogsKept(L.LightningModule):
    """Gives a metric ids that are on the CPU, and logs it in every ``period``-th step."""

    def __init__(self, period):
        super().__init__()
        self.kept, self.period = Kept(), period

    def validation_step(self, x, index):
        self.kept.update(x, torch.ones(len(x), dtype=torch.int64))
        if index % self.period == 0:
            self.log("kept", self.kept)


def validate(period):
    loader = DataLoader(torch.ones(7, 2))
    return device_trainer().validate(LogsKept(period), loader, verbose=False)[0]["kept"]


@pytest.mark.parametrize(("setup", "period"), [("single", 2), ("alone", 1)])
def test_a_logged_metric_with_cpu_items(devices, setup, period):
    assert set(devices.run(validate, period, setup=setup)) == {14 + 14 + 7}
