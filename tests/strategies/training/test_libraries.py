"""The streams, loaders and samplers of other libraries."""

import functools
import importlib.util

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_gather.samplers import GlobalBatchSampler
from tests.strategies.training.models import (
    KINDS,
    Towers,
    assert_trains_as,
    cut,
    fit,
    join_streams,
)
from tests.strategies.training.test_resume import assert_resumes


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def collate(rows):
    return torch.tensor([row["id"] for row in rows])


def split_stream(rank, world, shards, make_loader=DataLoader):
    import datasets.distributed

    whole = datasets.Dataset.from_dict({"id": range(19)}).to_iterable_dataset(shards)
    part = datasets.distributed.split_dataset_by_node(whole, rank, world)
    return make_loader(part, batch_size=3, collate_fn=collate)


def stream_from_hugging_face(folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    rank, world = dist.get_rank(), dist.get_world_size()
    for shards in 1, 2 * world:  # split by sample, and by shard
        ids = [torch.cat([*split_stream(each, world, shards)]).tolist() for each in range(world)]
        fit(model := Towers(KINDS), split_stream(rank, world, shards), max_epochs=2)
        assert_trains_as(model, [join_streams(ids, 3)] * 2)
    moments = {"step-0-1": 1, "epoch-0-3": 3, "step-1-2": 5}
    make_loader = functools.partial(split_stream, rank, world, 1)
    assert_resumes(make_loader, folder / "plain", moments)
    make_loader = functools.partial(split_stream, rank, world, 1, StatefulDataLoader)
    assert_resumes(make_loader, folder / "unshuffled", moments, model=Towers, val=None)

    make_loader = functools.partial(StatefulDataLoader, range(16), 2, shuffle=True)
    assert_resumes(lambda: torch.manual_seed(rank) and make_loader(), folder / "map", moments)
    fit(model := Towers(), StatefulDataLoader(range(13), 2))
    assert_trains_as(model, [cut(range(13), 6)])


@needs("datasets")
@needs("torchdata")
def test_hugging_face_streams_and_stateful_loaders(ranks, tmp_path):
    ranks.run(stream_from_hugging_face, tmp_path)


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


@needs("sentence_transformers")
def test_sentence_transformers_sampler_without_duplicates(ranks):
    ranks.run(train_without_duplicates, world=2)
