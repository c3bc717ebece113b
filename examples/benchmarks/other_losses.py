"""Time SigLIP, InfoNCE, NT-Xent and SupCon, forward and backward, beside their fastest peers.

python examples/benchmarks/other_losses.py [--size 4096x128] [--losses siglip supcon]
"""

import argparse

import harness
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_gather import losses


def siglip(a, b):
    with harness.peers():
        from open_clip.loss import SigLipLoss

    def peer(**options):
        loss = SigLipLoss(rank=dist.get_rank(), world_size=dist.get_world_size(), **options)
        return lambda: loss(F.normalize(a), F.normalize(b), 10.0, -10.0)

    peers = {f"open_clip, {mode}": peer(dist_impl=mode) for mode in ("gather", "bidir")}
    peers["open_clip, in chunks"] = peer(chunk_size=256)
    return lambda: losses.siglip_loss(a, b, 10.0, -10.0), peers


def info_nce(a, b):
    with harness.peers():
        from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    peer = MultipleNegativesRankingLoss(None, scale=20.0, gather_across_devices=True)
    peers = {"sentence-transformers": lambda: peer.compute_loss_from_embeddings([a, b], None)}
    return lambda: losses.info_nce_loss(a, b, 20.0), peers


def nt_xent(a, b):
    with harness.peers():
        from lightly.loss import NTXentLoss

    peer = NTXentLoss(temperature=0.1, gather_distributed=True)
    return lambda: losses.nt_xent_loss(a, b, 10.0), {"lightly": lambda: peer(a, b)}


def supcon(a, _):
    with harness.peers():
        from pytorch_metric_learning.losses import SupConLoss
        from pytorch_metric_learning.utils.distributed import DistributedLossWrapper

    labels = torch.randint(min(100, len(a) // 2), (len(a),))
    # `efficient=True` does less work, but its gradient is not that of one process.
    peer = DistributedLossWrapper(SupConLoss(temperature=0.1))
    peers = {"pytorch-metric-learning": lambda: peer(a, labels)}
    return lambda: losses.supcon_loss(a, labels, 10.0), peers


LOSSES = {each.__name__: each for each in (siglip, info_nce, nt_xent, supcon)}


def compare(name, batch, width, seconds):
    a = torch.randn(batch // dist.get_world_size(), width)
    b = a + 2 * torch.randn_like(a)  # a half-trained model
    inputs = [a.requires_grad_(), b.requires_grad_()]
    ours, peers = LOSSES[name](a, b)
    steps = {
        who: lambda loss=loss: torch.autograd.grad(loss(), inputs, allow_unused=True)[0]
        for who, loss in ({"ours": ours} | peers).items()
    }
    gradient = steps["ours"]()
    for who in peers:
        assert (steps[who]() - gradient).norm() <= 1e-4 * gradient.norm(), f"{who} differs"
    times = harness.time_in_turns(steps, seconds)
    fastest = min(peers, key=times.get)
    return [
        name,
        fastest,
        f"{times['ours']:.1f}",
        f"{times[fastest]:.1f}",
        f"{times[fastest] / times['ours']:.2f}x",
        *(f"{harness.peak_growth(steps[who]):.0f}" for who in ("ours", fastest)),
    ]


def run(args):
    packages = ["open_clip_torch", "sentence-transformers", "lightly", "pytorch-metric-learning"]
    figures = ["ours, ms", "peer, ms", "speed-up", "ours, MiB", "peer, MiB"]
    harness.print_heading(["torch", *packages], [f"loss at {args.size}", "fastest peer", *figures])
    for name in args.losses:
        harness.print_row(compare(name, *map(int, args.size.split("x")), args.seconds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="4096x128", help="global batch x width")
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    parser.add_argument("--seconds", type=float, default=10, help="timing for each loss")
    harness.launch(run, parser.parse_args())
