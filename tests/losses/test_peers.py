"""The values and gradients that people get from other libraries."""

from unittest import mock

import pytest
import torch

from tests.checks import assert_close
from tests.losses.cases import Case, arguments_for, in_one_process, over_ranks, value_and_gradients

SPLIT = 5, 0, 3
SENTENCE_LOSSES = "sentence_transformers.sentence_transformer.losses"


def check(loss, peer, frozen=(), tolerance=1e-9, **options):
    case = Case(loss, arguments_for(loss, 40, scale=4.0), frozen=frozen)
    expected = value_and_gradients(peer, case.arguments, frozen)
    assert_close(in_one_process(case, **options), expected, tolerance)


def test_open_clip():
    peers = pytest.importorskip("open_clip.loss")
    clip, siglip = peers.ClipLoss(), peers.SigLipLoss()
    check("clip_loss", lambda a, b, **rest: clip(a, b, **rest), normalize=False)
    # This one rounds its logits to float32.
    check(
        "siglip_loss", lambda a, b, **rest: siglip(a, b, **rest).double(), (), 1e-5, normalize=False
    )


def test_lightly():
    peer = pytest.importorskip("lightly.loss").NTXentLoss(temperature=0.25)
    check("nt_xent_loss", lambda view1, view2, logit_scale: peer(view1, view2), ["logit_scale"])


def test_pytorch_metric_learning():
    peer = pytest.importorskip("pytorch_metric_learning.losses").SupConLoss(temperature=0.25)
    check(
        "supcon_loss", lambda features, labels, logit_scale: peer(features, labels), ["logit_scale"]
    )


def check_on_ranks(ranks, cases, peers):
    for case, peer, actual in zip(cases, peers, over_ranks(ranks, cases), strict=True):
        assert_close(actual, value_and_gradients(peer, case.arguments, case.frozen))


def retrieval_case(negatives_each, **options):
    arguments = arguments_for("info_nce_loss", sum(SPLIT), scale=4.0, noise=2, **options)
    if negatives_each:
        arguments["negatives"] = torch.randn(sum(SPLIT), negatives_each, 5, dtype=torch.float64)
    return Case("info_nce_loss", arguments, SPLIT, SPLIT, frozen=["logit_scale"])


def as_columns(queries, documents, negatives=None):
    return [queries, documents, *([] if negatives is None else negatives.unbind(1))]


def test_multiple_negatives_ranking_loss(ranks):
    kind = pytest.importorskip(SENTENCE_LOSSES).MultipleNegativesRankingLoss

    def peer(queries, documents, logit_scale, negatives=None, **options):
        columns = as_columns(queries, documents, negatives)
        return kind(None, scale=4.0, **options).compute_loss_from_embeddings(columns, None)

    settings = [
        ((), "joint"),
        (("query_to_query",), "joint"),
        (("doc_to_doc",), "joint"),
        (("doc_to_query",), "joint"),
        (("doc_to_query",), "per_direction"),
        (("query_to_query", "doc_to_query", "doc_to_doc"), "joint"),
    ]
    cases = [
        retrieval_case(each, directions=("query_to_doc", *more), partition_mode=mode)
        for more, mode in settings
        for each in (0, 2)
    ]
    check_on_ranks(ranks, cases, [peer] * len(cases))


def test_gist_embed_loss(ranks):
    """Its margin has the other sign, and its documents never meet the hard negatives."""
    kind = pytest.importorskip(SENTENCE_LOSSES).GISTEmbedLoss
    tokenizer = mock.Mock(spec=pytest.importorskip("transformers").PreTrainedTokenizerBase)

    def model(key):
        def embed(features):
            return {"sentence_embedding": features[key]}

        return mock.Mock(side_effect=embed, tokenizer=tokenizer, max_seq_length=1)

    def peer(queries, documents, guide, directions, false_negative_margin, negatives=None, **_):
        loss = kind(
            model("own"),
            model("guide"),
            temperature=0.25,
            margin=-false_negative_margin,
            contrast_anchors="query_to_query" in directions,
            contrast_positives="doc_to_doc" in directions,
        )
        columns = zip(as_columns(queries, documents, negatives), as_columns(*guide), strict=True)
        return loss([{"own": own, "guide": of_guide} for own, of_guide in columns], None)

    cases = []
    for each, more in ((0, ("query_to_query", "doc_to_doc")), (1, ("query_to_query",)), (1, ())):
        for margin in (0.0, -0.2):
            guide = (*torch.randn(2, 8, 3).double(), torch.randn(8, 1, 3).double())[: 2 + each]
            options = {"directions": ("query_to_doc", *more), "false_negative_margin": margin}
            cases.append(retrieval_case(each, guide=guide, **options))
    check_on_ranks(ranks, cases, [peer] * len(cases))


def test_distill_clip_loss(ranks):
    loss = pytest.importorskip("open_clip.loss").DistillClipLoss()

    def peer(a, b, logit_scale, teacher_a, teacher_b, teacher_logit_scale, normalize):
        teacher = teacher_a.detach(), teacher_b.detach(), teacher_logit_scale
        return loss(a, b, logit_scale, *teacher)[1]

    teacher = arguments_for("clip_loss", 8, width=7, scale=2.0)
    arguments = arguments_for("clip_loss", 8, scale=4.0, normalize=False)
    arguments |= {f"teacher_{name}": value for name, value in teacher.items()}
    check_on_ranks(ranks, [Case("distillation_loss", arguments, SPLIT)], [peer])
