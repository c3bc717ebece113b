"""The streams, loaders, samplers and models of other libraries."""

import collections
import functools
import importlib.util
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_gather.callbacks import GatherOutputs
from lightning_gather.losses import nt_xent_loss
from lightning_gather.samplers import GlobalBatchSampler
from tests.checks import assert_close
from tests.strategies.training.models import (
    KINDS,
    Towers,
    assert_trains_as,
    cut,
    fit,
    joined_batches,
)
from tests.strategies.training.test_real_models import Net, state_after
from tests.strategies.training.test_resume import assert_resumes
from tests.trainers import make_trainer


def needs(*packages):
    is_missing = not all(map(importlib.util.find_spec, packages))
    return pytest.mark.skipif(is_missing, reason=f"needs {', '.join(packages)}")


def collate(rows):
    return torch.tensor([row["id"] for row in rows])


ROWS = 19


def write_files(folder):
    from litdata.streaming.cache import Cache
    from webdataset import TarWriter

    cache = Cache(str(folder / "lit"), chunk_size=4)
    for index in range(ROWS):
        cache[index] = {"id": index}
    cache.done()
    cache.merge()
    for shard, ids in enumerate(cut(range(ROWS), 4)):
        with TarWriter(str(folder / f"{shard}.tar")) as tar:
            for index in ids:
                tar.write({"__key__": str(index), "cls": index})


def make_stream(library, folder, workers):
    import datasets.distributed
    import litdata
    import webdataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    options = {"batch_size": 3, "collate_fn": collate, "num_workers": workers}
    if library == "litdata":
        dataset = litdata.StreamingDataset(str(folder / "lit"), drop_last=False)
        return litdata.StreamingDataLoader(dataset, **options)
    if library == "webdataset":
        splitting = {"nodesplitter": webdataset.split_by_node, "empty_check": False}
        shards = sorted(map(str, folder.glob("*.tar")))
        dataset = webdataset.WebDataset(shards, shardshuffle=False, **splitting)
        return DataLoader(dataset.map(lambda row: {"id": int(row["cls"])}), **options)
    dataset = datasets.Dataset.from_dict({"id": range(ROWS)}).to_iterable_dataset(4)
    if "split" in library:
        dataset = datasets.distributed.split_dataset_by_node(dataset, dist.get_rank(), 2)
    return (StatefulDataLoader if "stateful" in library else DataLoader)(dataset, **options)


class Predicting(Towers):
    def predict_step(self, ids):
        return ids

    test_step = predict_step


def use_stream(library, folder, workers):
    make_loader = functools.partial(make_stream, library, folder, workers)
    outputs = GatherOutputs()
    trainer = fit(model := Predicting(KINDS), make_loader(), callbacks=[outputs])
    (batches,) = joined_batches(model)
    assert_trains_as(model, [batches])
    assert sorted(itertools.chain(*batches)) == list(range(ROWS))
    for stage in "test", "predict":
        getattr(trainer, stage)(model, make_loader())
        assert sorted(outputs.result(stage).tolist()) == list(range(ROWS))
    last = len(batches)
    moments = {"step-0-2": 2} | ({} if workers else {f"epoch-0-{last}": last, "step-1-1": last + 1})
    assert_resumes(make_loader, folder / f"{library}{workers}", moments, model=Towers, val=None)


@needs("datasets", "litdata", "torchdata", "webdataset")
@pytest.mark.parametrize(
    "library", ["datasets", "split", "stateful", "stateful split", "litdata", "webdataset"]
)
def test_streams_give_each_sample_once_and_resume(ranks, tmp_path, library):
    write_files(tmp_path)
    for workers in 0, 1:
        ranks.run(use_stream, library, tmp_path, workers, world=2)


def use_map_style_libraries(folder):
    from pytorch_metric_learning.samplers import MPerClassSampler
    from timm.data.distributed_sampler import OrderedDistributedSampler
    from torchdata.stateful_dataloader import StatefulDataLoader

    moments = {"step-0-1": 1, "epoch-0-3": 3, "step-1-2": 5}
    assert_resumes(lambda: StatefulDataLoader(range(16), 2, shuffle=True), folder, moments)

    sampler = MPerClassSampler([x // 4 for x in range(64)], 4, 12, length_before_new_iter=36)
    fit(model := Towers(), DataLoader(range(64), 4, sampler=sampler))
    for batch in joined_batches(model)[0]:
        assert sorted(collections.Counter(x // 4 for x in batch).values()) == [4, 4, 4]

    outputs, sampler = GatherOutputs(), OrderedDistributedSampler(range(23))
    make_trainer(callbacks=[outputs]).test(Predicting(), DataLoader(range(23), 4, sampler=sampler))
    assert outputs.result("test").tolist() == list(range(23))


@needs("pytorch_metric_learning", "timm", "torchdata")
def test_map_style_loaders_and_samplers(ranks, tmp_path):
    ranks.run(use_map_style_libraries, tmp_path)


TEXTS = [f"text {index % 9 if index % 2 else 0}" for index in range(20)]


def train_without_duplicates():
    import datasets
    from sentence_transformers.sampler import NoDuplicatesBatchSampler

    torch.manual_seed(dist.get_rank())
    sampler = NoDuplicatesBatchSampler(datasets.Dataset.from_dict({"text": TEXTS}), 6, False)
    loader = DataLoader(range(20), batch_sampler=GlobalBatchSampler(sampler))
    fit(model := Towers(KINDS), loader, max_epochs=2)
    epochs = [torch.manual_seed(epoch) and list(sampler) for epoch in range(2)]
    assert_trains_as(model, epochs)
    assert epochs[0] != epochs[1]
    for batches in epochs:
        assert sorted(index for batch in batches for index in batch) == list(range(20))
        assert all(len({TEXTS[index] for index in batch}) == len(batch) for batch in batches)
    outputs = GatherOutputs()
    make_trainer(callbacks=[outputs]).test(
        Predicting(), DataLoader(range(20), batch_sampler=sampler)
    )
    assert sorted(outputs.result("test").tolist()) == list(range(20))


@needs("sentence_transformers")
def test_sentence_transformers_sampler_without_duplicates(ranks):
    ranks.run(train_without_duplicates, world=2)


class Crops:
    """Two random views of each image."""

    def __len__(self):
        return 14

    def __getitem__(self, index):
        from torchvision.transforms import v2

        image = torch.rand(3, 24, 24, generator=torch.Generator().manual_seed(index)).double()
        crop = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()])
        return crop(image), crop(image)


def simclr():
    import timm

    def loss(module, views):
        return nt_xent_loss(*map(module.net, views), 2.0)

    return Net(lambda: timm.create_model("test_efficientnet", num_classes=8), loss)


class MaskedTexts:
    """Of different lengths. A text may have no masked token."""

    def __len__(self):
        return 14

    def __getitem__(self, index):
        ids = torch.arange(index, 2 * index + 3) % 17 + 2
        is_masked = torch.rand(len(ids)) < 0.3
        return ids.where(~is_masked, 1), ids.where(is_masked, -100)


def pad(rows):
    ids, labels = zip(*rows, strict=True)
    ids, labels = pad_sequence(ids, True), pad_sequence(labels, True, -100)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": labels}


def masked_language_model():
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(vocab_size=19, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    config.update({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    return Net(lambda: BertForMaskedLM(config).train(), lambda x, batch: x.net(**batch).loss)


@needs("timm", "transformers")
@pytest.mark.parametrize(
    ("make_module", "dataset", "collate_fn"),
    [(simclr, Crops(), None), (masked_language_model, MaskedTexts(), pad)],
    ids=["timm", "transformers"],
)
def test_real_models_end_with_one_ranks_weights(ranks, make_module, dataset, collate_fn):
    loading = {"shuffle": True, "collate_fn": collate_fn}
    (expected,) = ranks.run(state_after, make_module, dataset, loading=loading, world=1)
    for world in 2, 3:
        for state in ranks.run(state_after, make_module, dataset, loading=loading, world=world):
            assert_close(state, expected, 1e-7)
