"""What a release has promised: its public names and signatures, and its stored state.

Add to ``released/`` with each release. Never change what is there.
"""

import importlib
import inspect
import pathlib
import pkgutil
import re

import lightning as L
import pytest
import torch
from torchmetrics import AUROC

from lightning_gather import Rows, losses, metrics
from tests.checks import assert_close
from tests.released.user_code import LOSSES
from tests.trainers import make_trainer

RELEASED = pathlib.Path(__file__).parent / "released"
PARTS = ["", ".callbacks", ".compat", ".losses", ".metrics", ".samplers", ".strategies", ".testing"]
ALWAYS_PINNED = ("__init__", "forward", "update", "plot", "in_stand_in_step", "set_batch_size")
# The changelog has the upgrade steps.
NEW_DEFAULTS = "exact_train=False, sync_logs=False", "exact_train=True, sync_logs=None"


def public_interface():
    for part in PARTS:
        module = importlib.import_module(f"lightning_gather{part}")
        for name in module.__all__:
            yield from describe(f"lightning_gather{part}.{name}", getattr(module, name))


def describe(name, value):
    """The lines that a release records for one public name."""
    if not inspect.isclass(value):
        yield name + (str(plain_signature(value)) if callable(value) else "")
        return
    ours = [cls for cls in value.__mro__ if cls.__module__.startswith("lightning_gather")]
    hosts = [cls for cls in value.__mro__ if cls not in ours]
    yield f"class {name}({hosts[0].__name__})"
    for member in sorted({member for cls in ours for member in vars(cls)}):
        # What a host such as Callback defines is the host's to keep.
        is_new = not member.startswith("_") and not any(hasattr(cls, member) for cls in hosts)
        if (is_new and not name.endswith(("Strategy", "Mixin"))) or member in ALWAYS_PINNED:
            yield from describe(f"{name}.{member}", getattr(value, member))


def plain_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def is_honoured(line):
    """Whether a program that relies on this recorded line still works."""
    name, _, arguments = line.removeprefix("class ").removesuffix(")").partition("(")
    module, public = re.match(r"(lightning_gather(?:\.[a-z]+(?=\.))?)\.(\w+)", name).groups()
    if public not in importlib.import_module(module).__all__:
        return False
    try:
        value = pkgutil.resolve_name(name)
    except AttributeError:
        return False
    if line.startswith("class "):
        return arguments in [cls.__name__ for cls in value.__mro__]
    if not line.endswith(")"):
        return True
    return accepts_the_calls_of(eval(f"lambda {arguments}: None"), value)


def accepts_the_calls_of(released, function):
    """Each released parameter is as it was and where it was, and each new one is optional."""
    old, new = (plain_signature(each).parameters for each in (released, function))
    by_position = [[x for x in each.values() if x.kind <= x.VAR_POSITIONAL] for each in (old, new)]
    added = [each for name, each in new.items() if name not in old]
    return (
        all(new.get(name) == each for name, each in old.items())
        and by_position[1][: len(by_position[0])] == by_position[0]
        and all(x.default is not x.empty or x.kind == x.VAR_KEYWORD for x in added)
    )


@pytest.mark.parametrize("record", sorted(RELEASED.glob("interface*.txt")), ids=lambda x: x.name)
def test_the_public_interface(record):
    lines = record.read_text().replace(*NEW_DEFAULTS).splitlines()
    assert [line for line in lines if not is_honoured(line)] == []


def test_a_change_that_breaks_a_call_is_noticed():
    def accepts(arguments):
        return accepts_the_calls_of(lambda a, b=1, *, c=2: None, eval(f"lambda {arguments}: None"))

    assert accepts("a, b=1, d=0, *, e=0, c=2")
    broken = ["a, *, b=1, c=2", "a, d=0, b=1, *, c=2", "a, b=1, *, c=3", "a, b=1, *, c=2, d"]
    assert not any(map(accepts, broken))
    assert all(map(is_honoured, public_interface()))
    assert not is_honoured("lightning_gather.TensorBucket.gone(self)")
    assert not is_honoured("class lightning_gather.losses.CLIPLoss(Metric)")


class Remembers(metrics.GatherMetric):
    def __init__(self):
        super().__init__()
        self.add_gather_state("samples", persistent=True)

    def update(self, names, boxes):
        self.samples.append({"names": names, "boxes": boxes})

    def compute(self):
        return dict(zip(self.samples["names"], map(len, self.samples["boxes"]), strict=True))


class Everything(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.losses = torch.nn.ModuleDict({name: getattr(losses, name)() for name in LOSSES})
        self.own, self.fused = Remembers(), metrics.fuse_sync(AUROC("binary"))
        self.retrieval, self.knn = metrics.EmbeddingRetrieval(1), metrics.KNNAccuracy(1)
        for metric in (self.fused, self.retrieval, self.knn):
            metric.persistent(True)


def save_checkpoint(path):
    model, axes = Everything(), torch.eye(4)
    for number, loss in enumerate(model.losses.values(), 1):
        loss.log_scale.data.fill_(number / 2)
    model.losses["SigLIPLoss"].logit_bias.data.fill_(-3)
    model.own.update(["a", "b"], Rows([torch.zeros(2, 4), torch.zeros(0, 4)]))
    model.fused.update(torch.tensor([0.1, 0.4, 0.35, 0.8]), torch.tensor([0, 0, 1, 1]))
    model.retrieval.update(documents=axes, document_ids=list("abcd"))
    model.retrieval.update(axes[:2], relevant_ids=[["a", "c"], ["b"]])
    model.knn.update(axes, torch.arange(4), bank=True)
    model.knn.update(axes, torch.tensor([0, 1, 2, 2]))
    trainer = make_trainer()
    trainer.strategy.connect(model)
    trainer.save_checkpoint(path)


@pytest.mark.parametrize("release", ["0.1.0", "this one"])
def test_a_stored_checkpoint_loads_whole(release, tmp_path):
    path = RELEASED / f"{release}.ckpt"
    if release == "this one":
        save_checkpoint(path := tmp_path / "new.ckpt")
    model = Everything()
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    temperatures = torch.stack([loss.temperature for loss in model.losses.values()])
    assert_close(temperatures, torch.arange(1, 6).div(-2).exp(), 1e-6)
    assert model.losses["SigLIPLoss"].logit_bias == -3
    assert model.own.compute() == {"a": 2, "b": 0}
    assert model.fused.compute() == model.knn.compute() == 0.75
    assert model.retrieval.compute()["recall@1"] == 0.75
