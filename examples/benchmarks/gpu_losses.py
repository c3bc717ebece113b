"""Time clip_loss and siglip_loss on one GPU, forward and backward, beside the peers installed.

python examples/benchmarks/gpu_losses.py [--size 65536x768] [--dtype bfloat16]

The peers are open_clip_torch, inf-cl, memeff and siglip-kernel, and a dense loss under
torch.compile. With `--device cpu` and tiny sizes, it runs what a CPU can.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import math
import statistics
import time

import torch
import torch.nn.functional as F

from lightning_gather.losses import clip_loss, siglip_loss

SCALE, BIAS = 1 / 0.07, -10.0


def dense_clip(a, b, scale, bias):
    logits, targets = (
        scale * F.normalize(a) @ F.normalize(b).T,
        torch.arange(len(a), device=a.device),
    )
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2


def dense_siglip(a, b, scale, bias):
    logits = scale * F.normalize(a) @ F.normalize(b).T + bias
    return (F.softplus(logits).sum() - logits.diagonal().sum()) / len(a)


def open_clip(a, b, scale, bias, *, name):
    return _open_clip_loss(name)(F.normalize(a), F.normalize(b), scale, bias)


@functools.cache
def _open_clip_loss(name):
    loss = getattr(importlib.import_module("open_clip.loss"), name)(cache_labels=True)
    return loss if name == "SigLipLoss" else lambda a, b, scale, bias: loss(a, b, scale)


def inf_cl(a, b, scale, bias):
    from inf_cl import cal_flash_loss

    a, b, head = F.normalize(a), F.normalize(b), math.gcd(a.shape[1], 256)
    directions = (cal_flash_loss(*xy, scale=scale, head_dim=head) for xy in ((a, b), (b, a)))
    return sum(terms.mean() for terms in directions) / 2


def memeff(a, b, scale, bias):
    from memeff import MemoryEfficientCLIPLoss

    return MemoryEfficientCLIPLoss(temperature=1 / SCALE, stable=False)(a, b)  # a fixed one


def siglip_kernel(a, b, scale, bias):
    from siglip_kernel import fused_siglip_loss

    return fused_siglip_loss(F.normalize(a), F.normalize(b), scale.log(), bias)


def ours(a, b, scale, bias, *, loss, impl):
    return loss(a, b, scale, *[bias] * (loss is siglip_loss), impl=impl)


def contenders(loss, on_gpu):
    """Rows of a name, a function, the package that it needs, and whether it needs a GPU."""
    is_clip = loss is clip_loss
    dense = dense_clip if is_clip else dense_siglip
    name = "ClipLoss" if is_clip else "SigLipLoss"
    compiled = torch.compile(dense, dynamic=False, backend="inductor" if on_gpu else "eager")
    rows = [
        ("ours, torch", functools.partial(ours, loss=loss, impl="torch"), "torch", False),
        ("ours, triton", functools.partial(ours, loss=loss, impl="triton"), "triton", True),
        ("open_clip", functools.partial(open_clip, name=name), "open_clip", False),
        ("dense, compiled", compiled, "torch", False),
    ]
    if is_clip:
        return [*rows, ("inf-cl", inf_cl, "inf_cl", True), ("memeff", memeff, "memeff", True)]
    return [*rows, ("siglip-kernel", siglip_kernel, "siglip_kernel", True)]


def make_inputs(size, args):
    batch, width = map(int, size.split("x"))
    torch.manual_seed(0)
    a = torch.randn(batch, width, device=args.device, dtype=getattr(torch, args.dtype))
    b = torch.randn_like(a).mul_(2).add_(a)  # a half-trained model
    numbers = (torch.tensor(number, device=args.device) for number in (SCALE, BIAS))
    return [tensor.requires_grad_() for tensor in (a, b, *numbers)]


def step(function, inputs):
    """The loss, and the gradient of the first input."""
    a = inputs[0]
    with torch.autocast(a.device.type, a.dtype, enabled=a.dtype != torch.float32):
        loss = function(*inputs)
    return loss.detach(), torch.autograd.grad(loss, inputs, allow_unused=True)[0]


def timed(work, on_gpu):
    """The time in ms, the growth of the peak memory in MiB, and the result."""
    before = growth = math.nan
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    start = time.perf_counter()
    result = work()
    if on_gpu:
        torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    if on_gpu:
        growth = (torch.cuda.max_memory_allocated() - before) / 2**20
    return 1000 * elapsed, growth, result


def measure(function, inputs, exact_gradient, seconds, on_gpu):
    """With no gradient to compare with, this is a single run."""
    work = functools.partial(step, function, inputs)
    first, memory, (loss, gradient) = timed(work, on_gpu)
    if exact_gradient is None:
        return [f"{first:.0f}", f"{memory:.0f}", f"{loss:.4f}", ""]
    error = (gradient - exact_gradient).norm() / exact_gradient.norm()
    times, began = [], time.perf_counter()
    while len(times) < 3 or time.perf_counter() - began < seconds:
        elapsed, memory, _ = timed(work, on_gpu)
        times.append(elapsed)
    return [f"{statistics.median(times):.2f}", f"{memory:.0f}", f"{loss:.4f}", f"{error:.1e}"]


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def compare(loss, size, args, *, only=None):
    on_gpu, inputs, exact_gradient = args.device != "cpu", make_inputs(size, args), None
    if only is None:
        wide = [tensor.detach().float().requires_grad_() for tensor in inputs]
        exact_gradient = step(functools.partial(ours, loss=loss, impl="torch"), wide)[1]
        del wide
    for name, function, package, needs_gpu in contenders(loss, on_gpu):
        if only not in (None, name):
            continue
        if importlib.util.find_spec(package) is None:
            cells = ["not installed", "", "", ""]
        elif needs_gpu and not on_gpu:
            cells = ["needs a GPU", "", "", ""]
        else:
            try:
                cells = measure(function, inputs, exact_gradient, args.seconds, on_gpu)
            except Exception as error:  # above all, a dense peer that runs out of memory
                if name.startswith("ours"):
                    raise
                cells = [type(error).__name__, "", "", ""]
        print_row(loss.__name__, size, name, *cells)
        if on_gpu:
            torch.cuda.empty_cache()


def run(args):
    on_gpu = args.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device. To try the script, pass --device cpu.")
    print(f"\n{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {args.dtype}", end="; ")
    print(f"torch {importlib.metadata.version('torch')}\n")
    columns = ["loss", "batch x width", "contender", "ms", "MiB", "value", "gradient error"]
    print_row(*columns)
    print_row(*["---"] * len(columns))
    for size in filter(None, (args.size, args.small_size)):
        for loss in (clip_loss, siglip_loss):
            compare(loss, size, args)
    if args.huge_size:
        compare(clip_loss, args.huge_size, args, only="ours, triton" if on_gpu else "ours, torch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--size", default="65536x768", help="batch x width; '' skips any size")
    parser.add_argument("--small-size", default="1024x768")
    parser.add_argument("--huge-size", default="1048576x512", help="one step of clip_loss alone")
    parser.add_argument("--seconds", type=float, default=2, help="timing for each contender")
    run(parser.parse_args())
