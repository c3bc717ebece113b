import contextlib
import functools

import pytest
import torch

from lightning_gather import search
from lightning_gather.compat import get_rank
from lightning_gather.losses import MaxSimLoss, maxsim_loss
from lightning_gather.metrics import EmbeddingRetrieval
from tests.accelerator.checks import assert_near, on_device, on_host, own_part, splits, waits_in
from tests.accelerator.pool import own_device
from tests.checks import error_of
from tests.maxsim.dense import (
    MASKS,
    dense_scores,
    expected_on,
    make_batch,
    part_of,
    results_of,
    small_blocks,
    texts,
)
from tests.search.tiles import small_tiles


def placed(batch, dtype, on_cpu=()):
    batch = batch | {x: batch[x].to(dtype) for x in MASKS}
    batch["logit_scale"] = batch["logit_scale"].float()
    return on_device(batch) | {name: batch[name] for name in on_cpu}


def check_the_loss(dtype, tolerance, autocast):
    """In turn with everything on the device, and with the masks, ids and scale on the CPU."""
    torch.manual_seed(1)
    batch = make_batch(10, 6, ids=True, width=15)
    batch |= {name: batch[name].to(dtype).double() for name in MASKS}
    for index, of_ranks in enumerate(zip(splits(10), splits(6)[::-1], strict=True)):
        on_cpu = [*MASKS.values(), "ids", "logit_scale"] if index == 1 else []
        own = placed(part_of(batch, get_rank(), *of_ranks), dtype, on_cpu)
        with (
            small_blocks() if index == 2 else contextlib.nullcontext(),
            torch.autocast(own_device().type, autocast, enabled=autocast is not None),
        ):
            found = results_of(functools.partial(maxsim_loss, return_stats=True), own)
        assert (found["loss"].device, found["loss"].dtype) == (own_device(), torch.float32)
        assert_near(found, expected_on(get_rank(), batch, *of_ranks), tolerance)


@pytest.mark.parametrize(
    ("setup", "dtype", "tolerance", "autocast"),
    [
        ("side", torch.float32, 1e-5, None),
        ("alone", torch.float32, 2e-3, torch.bfloat16),
        ("gloo", torch.bfloat16, 1e-2, None),
        ("single", torch.float16, 2e-3, torch.float16),
    ],
    ids=str,
)
def test_the_loss_equals_the_dense_one(devices, setup, dtype, tolerance, autocast):
    devices.run(check_the_loss, dtype, tolerance, autocast, setup=setup)


def count_waits():
    module = MaxSimLoss(learn_temperature=True, return_stats=True).to(own_device())
    waits = []
    for on_cpu in ([], MASKS.values()):
        batch = placed(make_batch(5, 3, ids=True), torch.float32, on_cpu)
        del batch["logit_scale"]
        waits += waits_in(functools.partial(results_of, module, batch))
    tokens, mask = batch["documents"], batch["document_mask"]  # the mask is on the CPU
    update = EmbeddingRetrieval(score="maxsim").to(own_device()).update
    return waits + waits_in(lambda: update(tokens, tokens, query_mask=mask, document_mask=mask))


def test_the_loss_and_an_update_make_no_host_wait(devices):
    assert not any(devices.run(count_waits, setup="side"))


def use_scales_that_differ():
    tokens, scale = on_device((torch.ones(2, 3, 4), torch.tensor(1.0 + get_rank())))
    maxsim_loss(tokens, tokens, scale)
    return str(error_of(maxsim_loss, tokens, tokens, 1.0))


def test_a_scale_on_the_device_is_checked_in_the_next_call(simulated):
    for message in simulated.run(use_scales_that_differ, setup="side"):
        assert "an earlier maxsim_loss: logit_scale is 1 on rank 0 but 2" in message


def check_the_search():
    """Small integers give exact products."""
    torch.manual_seed(0)
    (queries, query_mask), (documents, mask) = texts(10, 4, 6, 0), texts(110, 11, 6)
    queries, documents = queries.round().half(), documents.round().half()
    scores = dense_scores(queries.float(), documents.float(), query_mask, mask, False)
    expected = [each[:, :3] for each in scores.sort(descending=True, stable=True)]
    for index, (split, of_documents) in enumerate(zip(splits(10), splits(110)[::-1], strict=True)):
        asked = {"queries": queries, "query_mask": query_mask}
        asked = on_device({name: own_part(x, split) for name, x in asked.items()})
        held = {"documents": documents, "document_mask": mask, "document_ids": torch.arange(110)}
        held = {name: own_part(x, of_documents) for name, x in held.items()}
        held = held if index % 2 else on_device(held)
        metric = EmbeddingRetrieval(110, measures="hit", normalize=False, score="maxsim")
        metric.to(own_device()).update(**asked, **held, relevant_ids=own_part(expected[1], split))
        with small_tiles():
            found = search(**asked, **held, k=3, normalize=False, score="maxsim")
            assert metric.compute()["hit@110"] == 1
        assert found[0].device == own_device()
        assert_near(on_host(found), [own_part(each, split) for each in expected], 0)


@pytest.mark.parametrize("setup", ["side", "alone"])
def test_a_search_equals_a_full_sort(devices, setup):
    devices.run(check_the_search, setup=setup)
