"""The example on a tiny BERT that is made here, so that the tests download nothing."""

import importlib
import re

import pyarrow.parquet
import pytest
import torch
from torch.utils.data import default_collate

from tests.checks import assert_close, own_rows
from tests.examples.scripts import EXAMPLES, as_launched, run_on_this_rank
from tests.tiny_models import save_bert
from tests.trainers import make_trainer

SCRIPT = EXAMPLES / "text_retrieval.py"


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))


def test_it_runs(ranks, tiny_model, tmp_path):
    path = tmp_path / "code.parquet"
    options = "--model", tiny_model, "--pairs", 24, "--corpus", 21, "--batch", 8, "--output", path
    output, _ = ranks.run(run_on_this_rank, SCRIPT, *options, world=2)
    scores = re.findall(r"nDCG@10 (before|after): (0\.\d+)", output)
    assert [moment for moment, score in scores if float(score) > 0] == ["before", "after"]
    table = pyarrow.parquet.read_table(path).to_pydict()
    assert len(set(table["name"])) == len(table["embedding"]) == 21


def test_late_interaction_scores_alike_on_one_rank_and_on_two(ranks, tiny_model):
    script = EXAMPLES / "late_interaction.py"
    options = "--model", tiny_model, "--pairs", 8, "--corpus", 13, "--batch", 8
    outputs = (
        ranks.run(run_on_this_rank, script, *options, "--devices", n, world=n)[0] for n in (1, 2)
    )
    alone, shared = (re.findall(r"nDCG@10 (?:before|after): (0\.\d+)", x) for x in outputs)
    assert alone == shared
    assert len(alone) == 2


def mine(model_name):
    """The mined negatives, and those that a dense matrix of all cosines gives."""
    with as_launched(SCRIPT):
        example = importlib.import_module(SCRIPT.stem)
    functions = example.stdlib_functions.load(25, held_out=False)
    model = example.CodeSearch(model_name, functions).double()
    # A random BERT gives all texts nearly one embedding, so that none would pass the bound.
    mean = model(["pass"]).detach()
    model.encoder.register_forward_hook(lambda module, inputs, output: output - mean)
    model.trainer = make_trainer()
    model.trainer.strategy.set_world_ranks()
    queries, code = model(x.summary for x in functions), model(x.code for x in functions)
    scores = torch.cosine_similarity(queries[:, None], code, dim=2)
    is_right = torch.tensor([[x.summary == y.summary for x in functions] for y in functions])
    best = scores.masked_fill(is_right | (scores > 0.95 * scores.diag()[:, None]), -2).max(1)
    return model.mine_negatives(), best.indices.masked_fill(best.values == -2, -1).tolist()


def test_mining_searches_the_code_of_all_ranks(ranks, tiny_model):
    for found, expected in ranks.run(mine, tiny_model, world=2):
        assert found == expected
        assert len(set(found)) > 5


def first_step(model_name):
    """The samples, the loss, and the gradients after DDP's average."""
    with as_launched(SCRIPT):
        example = importlib.import_module(SCRIPT.stem)
    # Every other sample, so that no hard negative is a document too: the peer knows no ids.
    samples = example.training_samples(example.stdlib_functions.load(60, held_out=False))[::2]
    ids = [sample[key] for sample in samples for key in ("id", "negative_id")]
    samples = [x for x in samples if ids.count(x["id"]) == ids.count(x["negative_id"]) == 1]
    model, gradients = example.CodeSearch(model_name), {}
    model.on_after_backward = lambda: gradients.update(
        (name, weight.grad.clone()) for name, weight in model.encoder.transformer.named_parameters()
    )
    trainer = make_trainer(precision="64-true", max_steps=1)
    trainer.fit(model, iter([default_collate(own_rows(samples, (len(samples) - 3, 3)))]))
    return samples, trainer.callback_metrics["loss"], gradients


def test_the_first_step_is_that_of_sentence_transformers(ranks, tiny_model):
    from sentence_transformers import SentenceTransformer, losses

    samples, loss, gradients = ranks.run(first_step, tiny_model, world=2)[0]
    assert len(samples) - 3 > 16  # more than one chunk
    peer = SentenceTransformer(tiny_model, device="cpu").double().train()
    peer.max_seq_length = 64
    columns = [peer.tokenize([x[key] for x in samples]) for key in ("query", "code", "negative")]
    expected = losses.MultipleNegativesRankingLoss(peer, scale=20.0)(columns, None)
    expected.backward()
    assert_close(loss.double(), expected.detach(), 1e-6)
    weights = dict(peer[0].auto_model.named_parameters())
    assert_close(gradients, {name: weights[name].grad for name in gradients}, 1e-6)


def test_the_benchmark_on_its_texts(ranks, tiny_model):
    script = EXAMPLES / "benchmarks" / "padded_texts.py"
    options = "--model", tiny_model, "--max-tokens", 128, "--batch", 64, "--chunk-size", 4
    (output,) = ranks.run(run_on_this_rank, script, *options, "--rounds", 1, world=1)
    ours, unsorted, peer = map(float, re.findall(r"^\| [^|]+ \| (\d\.\d+) ", output, re.MULTILINE))
    assert 1 <= ours <= 1.1 < peer <= unsorted
