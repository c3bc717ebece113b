import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_gather import search
from lightning_gather.metrics import EmbeddingRetrieval, KNNAccuracy
from tests.accelerator.checks import on_device, own_part, splits
from tests.accelerator.pool import own_device
from tests.search.tiles import small_tiles


def check_search():
    """Small integers give exact products, with many ties."""
    queries, documents = torch.randint(-3, 4, (370, 6)).half().split([70, 300])
    scores = queries.float() @ documents.float().T
    excluded = scores.argmax(1, keepdim=True)
    scores.scatter_(1, excluded, -99).masked_fill_(scores > 20, -99)
    expected = [each[:, :4] for each in scores.sort(descending=True, stable=True)]
    for index, (of_queries, of_documents) in enumerate(zip(splits(70), splits(300)[::-1])):  # noqa: B905
        own = own_part(documents, of_documents)
        with small_tiles():
            found = search(
                on_device(own_part(queries, of_queries)),
                own if index % 2 else on_device(own),
                4,
                exclude_ids=on_device(own_part(excluded, of_queries)),
                max_score=20,
                normalize=False,
            )
        for result, whole in zip(found, expected, strict=True):
            assert result.device == own_device()
            assert result.cpu().equal(own_part(whole, of_queries))


@pytest.mark.parametrize("setup", ["side", "alone", "gloo", "single"])
def test_a_search_equals_a_full_sort(devices, setup):
    devices.run(check_search, setup=setup)


def test_one_process_searches_on_mps(simulated):
    simulated.run(check_search, setup="mps")


class DeviceWork(TorchDispatchMode):
    """The largest tensor on the device, and the devices of the products."""

    def __init__(self):
        super().__init__()
        self.largest, self.products = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [x.nbytes for x in tree_leaves(result) if torch.is_tensor(x) and not x.is_cpu]
        self.largest = max([self.largest, *sizes])
        if function.overloadpacket is torch.ops.aten.mm:
            self.products.add(result.device)
        return result


def check_a_corpus_on_the_cpu():
    documents, ids = torch.randn(1500, 128), torch.arange(1500)
    retrieval, knn = (
        kind(1, compute_on_cpu=True).to(own_device()) for kind in (EmbeddingRetrieval, KNNAccuracy)
    )
    rows, split = ids[:8], splits(1500)[0]
    for part in own_part(ids, split).split(100):
        retrieval.update(documents=on_device(documents[part]), document_ids=on_device(part))
        knn.update(*on_device((documents[part], part)), bank=True)
    retrieval.update(on_device(documents[rows]), relevant_ids=rows)
    knn.update(on_device(documents[rows]), rows)
    with small_tiles(), DeviceWork() as work:
        assert retrieval.compute()["recall@1"] == knn.compute() == 1
    assert work.products == {own_device()}
    assert work.largest < documents.nbytes / 10


@pytest.mark.parametrize("setup", ["alone", "single"])
def test_with_compute_on_cpu_the_device_holds_one_tile(devices, setup):
    devices.run(check_a_corpus_on_the_cpu, setup=setup)
