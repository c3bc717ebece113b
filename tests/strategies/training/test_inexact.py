"""``exact_train=False`` is Lightning's own training, and no option means no patch."""

import itertools

import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from tests.checks import recorded_calls
from tests.strategies.training.models import Towers, fit, own_stream, strategy, weights_of


class Noisy(Towers):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(1).double()

    def training_step(self, ids, batch_idx):
        self.log("rows", float(len(ids)), on_epoch=True)
        noise = self.norm(torch.rand(4, 1, dtype=torch.float64))[0, 0]
        return super().training_step(ids, batch_idx) * noise


def compare_with_stock_ddp():
    weighted = WeightedRandomSampler(torch.ones(14), 14, replacement=False)
    loaders = [DataLoader(range(14), 2), DataLoader(range(14), 2, sampler=weighted)]
    for loader in [*loaders, own_stream([6, 5, 6], 2)]:
        weights = []
        for using in "stock", strategy(exact_train=False):
            fit(model := Noisy(), loader, using=using, max_epochs=2)
            weights.append(weights_of(model))
        assert torch.equal(*weights)
    counts = []
    for is_ours, samples in itertools.product([False, True], [6, 18]):
        using = strategy(exact_train=False) if is_ours else "stock"
        with recorded_calls() as calls:
            fit(Noisy(), DataLoader(range(samples), 2), using=using)
        counts.append(len(calls))
    assert counts[1] - counts[0] == counts[3] - counts[2]


def test_it_is_stock_ddp_bit_for_bit(ranks):
    ranks.run(compare_with_stock_ddp)


def patches_of(trainer):
    """Each attribute that shadows a method, on all that the Trainer leads to."""
    found, seen, waiting = [], set(), [trainer]
    while waiting:
        owner = waiting.pop()
        for name, value in list(vars(owner).items()):
            if callable(getattr(type(owner), name, None)):
                found.append((type(owner).__name__.removeprefix("Gather"), name, value))
            is_lightnings = type(value).__module__.startswith("lightning.")
            for each in value if isinstance(value, list) else [value] * is_lightnings:
                if id(each) not in seen and type(each).__module__.startswith("lightning."):
                    seen.add(id(each))
                    waiting += [each] if hasattr(each, "__dict__") else []
    return found


class Inspecting(Towers):
    def training_step(self, ids, batch_idx):
        self.patches = patches_of(self.trainer)
        return self.loss(ids)


def find_patches(**options):
    using = strategy(**options) if options else "stock"
    fit(model := Inspecting(), DataLoader(range(6)), using=using, enable_progress_bar=True)
    wrappers = [x for *_, x in model.patches if type(x).__name__ == "Wrapper"]
    assert not any(type(each.__wrapped__) is type(each) for each in wrappers)  # none wrapped twice
    return sorted(each[:2] for each in model.patches)


def test_with_every_option_off_nothing_is_patched(ranks):
    off = dict.fromkeys(["exact_eval", "exact_train", "sync_logs", "fuse_metrics"], False)
    stock = ranks.run(find_patches)[0]
    assert ranks.run(find_patches, **off)[0] == stock
    assert len(ranks.run(find_patches, exact_train=True)[0]) > len(stock) + 10
