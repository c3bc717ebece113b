import contextlib
import functools
import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_gather import GatherMismatchError
from lightning_gather._comm import StepState, use_step
from lightning_gather.losses import MaxSimLoss, chunked_forward, info_nce_loss, maxsim_loss
from tests.checks import (
    TensorMemory,
    algorithms_of,
    assert_close,
    error_of,
    recorded_calls,
    the_same_error,
)
from tests.maxsim.dense import (
    MASKS,
    dense_loss,
    expected_on,
    make_batch,
    part_of,
    results_of,
    small_blocks,
)

with_stats = functools.partial(maxsim_loss, return_stats=True)


def check_random_batches():
    for seed in range(40):
        draw, rank = random.Random(seed), dist.get_rank()
        torch.manual_seed(seed)
        split, negative_split = ([draw.choice([0, 1, 2, 5]) for _ in range(3)] for _ in range(2))
        split[seed % 3] += 1
        negative_split = negative_split if seed % 4 else [0] * 3
        options = {"ids": draw.random() < 0.5, "normalize": draw.random() < 0.7}
        batch = make_batch(sum(split), sum(negative_split), **options)
        frozen = draw.sample([*MASKS, "logit_scale"], draw.randrange(3))
        with (
            small_blocks() if draw.random() < 0.7 else contextlib.nullcontext(),
            algorithms_of(draw.choice(["gloo", "nccl"])),
        ):
            found = results_of(with_stats, part_of(batch, rank, split, negative_split), frozen)
        assert_close(found, expected_on(rank, batch, split, negative_split, frozen))


def test_any_split_gives_one_process_loss_accuracy_and_gradients(ranks):
    ranks.run(check_random_batches)


def check_a_weighted_step():
    """Rank 1 stands in with the whole batch. The weight is only known after the forward pass."""
    torch.manual_seed(0)
    batch, split, rank = make_batch(8, 8, ids=True), (5, 0, 3), dist.get_rank()

    def weighted(**arguments):
        with use_step(StepState(is_stand_in=rank == 1)) as step:
            loss, stats = with_stats(**arguments)
        assert step.has_loss_rows == (rank != 1)
        step.loss_weight = split[rank] * 3 / 8
        return loss * step.loss_weight, stats

    found = results_of(weighted, batch if rank == 1 else part_of(batch, rank, split, split))
    for name, expected in expected_on(rank, batch, split, split).items():
        if name in ("loss", "logit_scale"):
            expected = expected * split[rank] * 3 / 8
        is_unused = rank == 1 and name in MASKS
        assert_close(found[name], torch.zeros_like(batch[name]) if is_unused else expected)


def test_a_weighted_step_with_a_stand_in(ranks):
    ranks.run(check_a_weighted_step)


def check_after_chunked_forward():
    torch.manual_seed(0)
    batch, split, rank = make_batch(8), (5, 0, 3), dist.get_rank()
    layer = torch.nn.Linear(6, 5).double()

    def loss_of(loss, encode, rows):
        tokens = {
            x: encode({"x": rows[x].nan_to_num(), "mask": rows[MASKS[x]]})
            for x in ("queries", "documents")
        }
        value, _ = loss(**rows | tokens)
        return value, *torch.autograd.grad(value, layer.weight)

    def in_chunks(inputs):
        options = {"chunk_size": 2, "chunk_mask": "mask", "chunk_pad_value": math.nan}
        return chunked_forward(lambda each: layer(each["x"]), inputs, **options)

    own = {name: x.split(split)[rank] if x.ndim else x for name, x in batch.items()}
    value, gradient = loss_of(with_stats, in_chunks, own)
    dist.all_reduce(gradient := gradient.contiguous() / 3)
    assert_close((value, gradient), loss_of(dense_loss, lambda each: layer(each["x"]), batch))


def test_after_chunked_forward(ranks):
    ranks.run(check_after_chunked_forward)


def test_it_is_the_loss_of_sentence_transformers():
    losses = pytest.importorskip("sentence_transformers.multi_vector_encoder.losses")
    from sentence_transformers.util import maxsim

    class Given(torch.nn.Module):
        similarity = staticmethod(maxsim)

        def forward(self, features, **_):
            return {"token_embeddings": F.normalize(features["x"], dim=2), **features}

    def theirs(logit_scale, **given):
        columns = [{"x": given[x], "attention_mask": given[mask]} for x, mask in MASKS.items()]
        return losses.MultiVectorMultipleNegativesRankingLoss(Given(), scale=1.7)(columns), {}

    torch.manual_seed(0)
    batch = make_batch(6, 6)
    for name, mask in MASKS.items():
        batch[name], batch[mask][:, 0] = torch.randn(batch[name].shape), True
    found = results_of(lambda **x: (maxsim_loss(**x).float(), {}), batch, ["logit_scale"])
    assert_close(found, results_of(theirs, batch, ["logit_scale"]), 1e-5)


def test_with_one_token_a_text_it_is_info_nce():
    queries, documents, negatives = torch.randn(3, 5, 1, 8, dtype=torch.float64)
    ids = {"ids": torch.tensor([0, 1, 1, 2, 3]), "negative_ids": torch.arange(5)}
    expected = info_nce_loss(queries[:, 0], documents[:, 0], 20.0, negatives=negatives[:, 0], **ids)
    assert_close(maxsim_loss(queries, documents, 20.0, negatives=negatives, **ids), expected)


def test_ids_may_be_strings():
    tokens, numbers, names = torch.randn(3, 2, 4), [0, 1, 0], ["a", "b", "a"]
    loss = functools.partial(maxsim_loss, tokens, tokens, 1.0, negatives=tokens)
    assert loss(ids=names, negative_ids=names) == loss(ids=numbers, negative_ids=numbers) < loss()
    with pytest.raises(ValueError, match="ids of its own kind, strings, but ids is integers"):
        loss(ids=numbers, negative_ids=names)


def check_one_graph():
    torch.manual_seed(0)
    own = part_of(make_batch(5, 10, ids=True), dist.get_rank(), (3, 0, 2), (6, 0, 4))
    own |= {name: x.unflatten(0, (len(x) // 2, 2)) for name, x in own.items() if "negative" in name}
    torch.compiler.reset()
    compiled = torch.compile(with_stats, fullgraph=True, backend="aot_eager")
    assert_close(results_of(compiled, own), results_of(with_stats, own), 0)


def test_it_compiles_as_one_graph(ranks):
    ranks.run(check_one_graph)


def test_padding_never_wins_where_all_products_are_negative():
    queries = torch.ones(2, 1, 1)
    documents, mask = torch.tensor([[[-1.0], [0]], [[5], [-3]]]), torch.tensor([[1, 0], [0, 1]])
    loss = maxsim_loss(queries, documents, 1.0, document_mask=mask, normalize=False)
    assert_close(loss, F.softplus(torch.tensor([-2.0, 2])).mean(), 1e-6)


def test_the_module_takes_negatives_for_each_pair():
    torch.manual_seed(0)
    batch, module = make_batch(3, 6, ids=True), MaxSimLoss(0.5, True, return_stats=True).double()
    expected = results_of(dense_loss, batch | {"logit_scale": module.log_scale.detach().exp()})
    del batch["logit_scale"]
    grouped = {name: x.unflatten(0, (3, 2)) for name, x in batch.items() if "negative" in name}
    found = results_of(module, batch | grouped)
    found["negatives"], found["logit_scale"] = (
        found["negatives"].flatten(0, 1),
        module.log_scale.grad / 2,
    )
    assert_close(found, expected, 1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_works_in_float32_under_autocast(dtype):
    torch.manual_seed(0)
    batch = make_batch(6, 3)
    batch |= {name: batch[name].to(dtype) for name in MASKS}
    with torch.autocast("cpu", torch.bfloat16):
        found = results_of(with_stats, batch)
    expected = results_of(dense_loss, batch | {name: batch[name].double() for name in MASKS})
    assert_close(found["loss"], expected["loss"].float(), 1e-6)
    for name in MASKS:
        assert_close(found[name], expected[name].to(dtype), max(1e-6, torch.finfo(dtype).eps))


def test_extreme_losses_keep_their_digits():
    tokens = torch.eye(4).view(2, 2, 4)
    assert maxsim_loss(tokens, tokens, 20.0).item() == pytest.approx(math.exp(-40), 1e-5, 0)
    collapsed = torch.ones(40, 3, 4)
    loss, stats = with_stats(collapsed, collapsed, 1e5)
    assert (loss.item(), stats["accuracy"]) == (pytest.approx(math.log(40)), 0)


def results_with(name, value, pairs):
    tokens = torch.eye(4).view(2, 2, 4)
    batch = {"queries": tokens[:pairs], "documents": tokens[:pairs], "negatives": tokens}
    if dist.get_rank() == 1:
        batch[name] = batch[name].where(batch[name] == 0, value)
    return results_of(with_stats, batch | {"logit_scale": torch.tensor(1.0)})


@pytest.mark.parametrize(("name", "value"), [("queries", math.nan), ("negatives", -math.inf)])
def test_a_token_that_is_not_finite_spoils_all_ranks(ranks, name, value):
    for results in ranks.run(results_with, name, value, 2):
        assert all(each.isnan().all() for each in results.values())


def test_no_pairs_give_zero(ranks):
    for results in ranks.run(results_with, "negatives", 1.0, 0):
        assert not any(each.any() for each in results.values())


def measure(pairs):
    """The peak memory, and the most bytes in an exchange."""
    queries, documents = (torch.randn(pairs, n, 16, requires_grad=True) for n in (32, 96))
    with TensorMemory() as memory, recorded_calls() as calls:
        maxsim_loss(queries, documents, 1.0, query_mask=(torch.arange(32) < 16).expand(pairs, -1))
    return memory.peak, max(call.nbytes for call in calls) / queries.nbytes


def test_memory_is_linear_and_only_real_query_tokens_travel(ranks):
    (small, _), (large, sent) = (ranks.run(measure, pairs, world=2)[0] for pairs in (40, 160))
    assert large < 4 * small
    assert sent <= 1  # half of two ranks' tokens


TOKENS = torch.ones(2, 3, 4)


def fail_on_rank_1(changes):
    arguments = {"queries": TOKENS, "documents": TOKENS, "logit_scale": 1.0}
    error = error_of(maxsim_loss, **arguments | (changes if dist.get_rank() == 1 else {}))
    assert_close(maxsim_loss(**arguments), torch.tensor(math.log(6)), 1e-6)
    return error


NO_PAIRS = {"queries": torch.empty(0), "documents": torch.empty(0)}


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"queries": TOKENS[0]}, ValueError, "queries must have shape (rows, tokens, width)"),
        ({"documents": TOKENS[:1]}, ValueError, "equal rows, but got 2 and 1"),
        ({"documents": TOKENS.long()}, TypeError, "floating-point"),
        ({"documents": TOKENS[..., :2]}, ValueError, "documents have width 2"),
        ({"query_mask": torch.ones(2, 2, dtype=int)}, ValueError, "must have shape (2, 3)"),
        ({"document_mask": torch.zeros(2, 3)}, TypeError, "must hold booleans or integers"),
        ({"negative_mask": TOKENS[0]}, ValueError, "negative_mask needs negatives"),
        ({"negatives": TOKENS, "negative_ids": [0, 1]}, ValueError, "negative_ids needs ids"),
        ({"ids": [0, 1]}, GatherMismatchError, "ids is None on ranks 0, 2 but integers on rank 1"),
        ({"logit_scale": 2.0}, GatherMismatchError, "logit_scale is 1 on ranks 0, 2 but 2"),
        ({"logit_scale": 1e8}, ValueError, "logit_scale must be at most"),
        ({"logit_scale": -1.0}, ValueError, "must be positive"),
        ({"normalize": False}, GatherMismatchError, "normalize=False"),
        (NO_PAIRS | {"negatives": TOKENS[..., :2]}, GatherMismatchError, "(1, 2) on rank 1"),
    ],
)
def test_one_rank_with_bad_input_fails_all(ranks, changes, kind, words):
    assert words in the_same_error(ranks.run(fail_on_rank_1, changes), kind)
