"""The values and gradients that people get from other libraries."""

import pytest

from tests.checks import assert_close
from tests.losses.cases import Case, arguments_for, in_one_process, value_and_gradients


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
