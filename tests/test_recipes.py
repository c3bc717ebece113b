"""The code of docs/recipes.md on uneven ranks, against sentence-transformers in one process."""

import os
import pathlib
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import default_collate

from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import assert_close
from tests.losses.grad_cache.test_wrapped_models import as_launched_by_accelerate
from tests.ranks import GROUP_TIMEOUT
from tests.test_docs import RECIPES, code_of, uncalled_functions
from tests.tiny_models import save_bert
from tests.trainers import make_trainer

STUDENT, TEACHER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
OFFLINE = "huggingface_hub.constants.HF_HUB_OFFLINE"  # or a model card would look its name up
RATE = 0.5


def plain_steps(parameters, **_):
    """Adam would hide a gradient's scale."""
    return torch.optim.SGD(parameters, RATE)


def trainer_on_ranks(strategy, **options):
    def note_the_queries(trainer, module, batch, index):
        own = batch["query"] if isinstance(batch, dict) else batch[0][0]
        vars(module).setdefault("steps", []).append(list(own))

    strategy = GatherDDPStrategy(timeout=GROUP_TIMEOUT)
    callback = LambdaCallback(on_train_batch_start=note_the_queries)
    return make_trainer(strategy, callbacks=[callback], **options)


def weights_of(model):
    return torch.cat([parameter.detach().view(-1) for parameter in model.parameters()])


def train_with_their_trainer(loss_class, pairs):
    """One step on all pairs, in chunks of 2."""
    import datasets
    import sentence_transformers as st

    model = st.SentenceTransformer(STUDENT, device="cpu")
    options = {"per_device_train_batch_size": 3, "max_steps": 1, "max_grad_norm": 0.0}
    options |= {"use_cpu": True, "ddp_backend": "gloo", "save_strategy": "no", "report_to": "none"}
    with as_launched_by_accelerate():
        trainer = st.SentenceTransformerTrainer(
            model,
            st.SentenceTransformerTrainingArguments("out", disable_tqdm=True, **options),
            datasets.Dataset.from_list(pairs),
            loss=loss_class(model),
            optimizers=(plain_steps(model.parameters()), None),
        )
        trainer.train()
    assert isinstance(trainer.loss.model, torch.nn.parallel.DistributedDataParallel)
    return model


@mock.patch(OFFLINE, True)
def run_the_page(folder):
    """The models' names lead to tiny ones in ``folder``, so nothing is downloaded."""
    code = code_of(RECIPES).replace("L.Trainer", "on_ranks").replace("torch.optim.AdamW", "plain")
    code += "\nCHUNKS['chunk_size'] = 2\nkept = train(CachedLoss, pairs[:6])"
    scope = {"on_ranks": trainer_on_ranks, "plain": plain_steps, "train": train_with_their_trainer}
    before = pathlib.Path.cwd()
    os.chdir(folder)
    try:
        assert uncalled_functions(code, folder, scope) == []
    finally:
        os.chdir(before)
    models = [scope["retriever"], *scope["students"], scope["kept"]]
    names = "pairs", "scored", "queries", "corpus", "qrels", "results"
    return (
        list(map(weights_of, models)),
        [model.steps for model in models[:3]],
        {name: scope[name] for name in names},
    )


@mock.patch(OFFLINE, True)
def test_the_recipes_give_what_sentence_transformers_does(ranks, tmp_path):
    st = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import evaluation, losses

    student = save_bert(tmp_path / STUDENT)
    save_bert(tmp_path / TEACHER, "BertForSequenceClassification")
    (weights, others), steps, (page, _) = zip(
        *ranks.run(run_the_page, tmp_path, world=2), strict=True
    )
    assert_close(weights, others, 0)

    def train(loss_class, batches):
        model = st.SentenceTransformer(student, device="cpu")
        loss, optimizer = loss_class(model), plain_steps(model.parameters())
        for columns, labels in map(default_collate, batches):
            optimizer.zero_grad()
            loss([model.preprocess(list(texts)) for texts in columns], labels).backward()
            optimizer.step()
        return model

    def in_steps(rows, fit):
        by_query = {row[0][0]: row for row in rows}
        queries = [first + second for first, second in zip(*(x[fit] for x in steps), strict=True)]
        assert list(map(len, queries)) == [4, 3]
        return [[by_query.pop(query) for query in step] for step in queries]

    pairs = [(tuple(pair.values()), 0) for pair in page["pairs"]]
    peers = [
        train(losses.MultipleNegativesRankingLoss, in_steps(pairs, 0)),
        train(losses.DistillKLDivLoss, in_steps(page["scored"], 1)),
        train(losses.MarginMSELoss, in_steps(page["scored"], 2)),
        train(losses.MultipleNegativesRankingLoss, [pairs[:6]]),
    ]
    start = weights_of(st.SentenceTransformer(student, device="cpu"))
    for own, peer in zip(weights, map(weights_of, peers), strict=True):
        assert (own - peer).norm() < 1e-3 * (peer - start).norm()

    cuts = dict.fromkeys(["ndcg_at_k", "mrr_at_k", "precision_recall_at_k", "map_at_k"], (1, 10))
    data = page["queries"], page["corpus"], page["qrels"]
    measured = evaluation.InformationRetrievalEvaluator(*data, **cuts)(peers[0])
    expected = {name: measured[f"cosine_{name}"] for name in page["results"]}
    assert measured["cosine_map@1"] == measured["cosine_precision@1"] != expected["recall@1"]
    assert page["results"] == pytest.approx(expected | {"map@1": expected["recall@1"]}, abs=1e-6)
