import pytest
import torchmetrics
from torchmetrics import Metric, MetricCollection, SumMetric

from lightning_gather.metrics import KNNAccuracy, fuse_sync

TESTED = rf"torchmetrics {torchmetrics.__version__} lacks. It is tested with torchmetrics 1\.6 to"


@pytest.mark.parametrize(
    ("base", "name", "make"),
    [
        (Metric, "_reduce_states", KNNAccuracy),
        (Metric, "_sync_dist", lambda: fuse_sync(SumMetric())),
        (MetricCollection, "_equal_metric_states", lambda: fuse_sync(MetricCollection({}))),
    ],
)
def test_a_renamed_method_stops_the_setup(monkeypatch, base, name, make):
    monkeypatch.delattr(base, name)
    with pytest.raises(RuntimeError, match=f"needs {base.__name__}.{name} .*{TESTED}"):
        make()


def test_a_renamed_attribute_stops_the_setup():
    metric = SumMetric()
    del metric._to_sync
    with pytest.raises(RuntimeError, match=f"needs Metric._to_sync .*{TESTED}"):
        fuse_sync(metric)
    assert type(metric) is SumMetric
