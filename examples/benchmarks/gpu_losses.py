"""Time clip_loss and siglip_loss on one GPU, forward and backward, under autocast.

python examples/benchmarks/gpu_losses.py [--cases 65536x768,bfloat16 ...] [--only NAME ...]

The baseline is a dense loss that does the work of open_clip's. Beside it run the peers that are
installed: open_clip_torch, inf-cl, memeff and siglip-kernel. With `--device cpu` and tiny sizes,
it runs what a CPU can.
"""

import argparse
import functools
import importlib.util
import math
import statistics
import time
import traceback

import torch
import torch.nn.functional as F
from dense_losses import local_clip_loss, local_siglip_loss

from lightning_gather.losses import clip_loss, siglip_loss

SCALE, BIAS = 1 / 0.07, -10.0
BASELINE = "dense"
# The last has the odd size that uneven ranks give.
CASES = ["65536x768,bfloat16", "65536x768,float32", "1024x512,bfloat16", "32771x768,float16"]


@functools.cache
def open_clip_loss(name):
    return getattr(importlib.import_module("open_clip.loss"), name)(cache_labels=True)


def open_clip(a, b, *numbers):
    loss = open_clip_loss("ClipLoss" if len(numbers) == 1 else "SigLipLoss")
    return loss(F.normalize(a), F.normalize(b), *numbers)


def inf_cl(a, b, scale):
    from inf_cl import cal_flash_loss

    a, b, head = F.normalize(a), F.normalize(b), math.gcd(a.shape[1], 256)
    directions = (cal_flash_loss(*xy, scale=scale, head_dim=head) for xy in ((a, b), (b, a)))
    return sum(terms.mean() for terms in directions) / 2


def memeff(a, b, scale):
    from memeff import MemoryEfficientCLIPLoss

    return MemoryEfficientCLIPLoss(temperature=1 / SCALE, stable=False)(a, b)  # a fixed one


def siglip_kernel(a, b, scale, bias):
    from siglip_kernel import fused_siglip_loss

    return fused_siglip_loss(F.normalize(a), F.normalize(b), scale.log(), bias)


def contenders(loss, on_gpu):
    """By name: a function, the package that it needs, and whether it needs a GPU."""
    dense = local_clip_loss if loss is clip_loss else local_siglip_loss
    compiled = torch.compile(dense, dynamic=False, backend="inductor" if on_gpu else "eager")
    rows = {
        BASELINE: (dense, "torch", False),
        "ours": (loss, "torch", False),
        "ours-torch": (functools.partial(loss, impl="torch"), "torch", False),
        "ours-triton": (functools.partial(loss, impl="triton"), "triton", True),
        "open_clip": (open_clip, "open_clip", False),
        "dense-compiled": (compiled, "torch", False),
    }
    if loss is clip_loss:
        return rows | {"inf-cl": (inf_cl, "inf_cl", True), "memeff": (memeff, "memeff", True)}
    return rows | {"siglip-kernel": (siglip_kernel, "siglip_kernel", True)}


def make_inputs(loss, case, device):
    size, dtype = case.split(",")
    torch.manual_seed(0)
    a = torch.randn(*map(int, size.split("x")), device=device, dtype=getattr(torch, dtype))
    b = torch.randn_like(a).mul_(2).add_(a)  # a half-trained model
    numbers = [SCALE] if loss is clip_loss else [SCALE, BIAS]
    return [x.requires_grad_() for x in (a, b, *(torch.tensor(n, device=device) for n in numbers))]


def step(function, inputs, autocast=True):
    """The loss, and the gradient of the first input. A gradient scaler's factor guards float16."""
    a, gain = inputs[0], 2.0**10
    dtype = torch.float16 if a.dtype == torch.float16 else torch.bfloat16
    with torch.autocast(a.device.type, dtype, enabled=autocast):
        loss = function(*inputs)
    gradient, *_ = torch.autograd.grad(loss * gain, inputs, allow_unused=True)
    return loss.detach(), gradient


def timed(work, on_gpu):
    """The time in ms, the growth of the peak memory in MiB, and the result."""
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    result = work()
    if on_gpu:
        torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    growth = torch.cuda.max_memory_allocated() - before if on_gpu else math.nan
    return 1000 * elapsed, growth / 2**20, result


def measure(function, inputs, exact_gradient, seconds):
    """The median time, the memory, the loss, and the gradient's relative error."""
    work, on_gpu = functools.partial(step, function, inputs), inputs[0].is_cuda
    loss, gradient = work()  # which compiles
    error = (gradient - exact_gradient).norm() / exact_gradient.norm()
    times, began = [], time.perf_counter()
    while len(times) < 3 or time.perf_counter() - began < seconds:
        elapsed, memory, _ = timed(work, on_gpu)
        times.append(elapsed)
    return statistics.median(times), memory, loss.item(), error.item()


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def compare(loss, case, args):
    """Print a row for each contender, and return whether all of ours ran."""
    on_gpu, inputs = args.device != "cpu", make_inputs(loss, case, args.device)
    wide = [tensor.detach().float().requires_grad_() for tensor in inputs]
    exact = step(functools.partial(loss, impl="torch"), wide, autocast=False)[1]
    baseline, has_run = math.nan, True
    for name, (function, package, needs_gpu) in contenders(loss, on_gpu).items():
        is_chosen = name in (BASELINE, *args.only) if args.only else name != "dense-compiled"
        if not is_chosen or importlib.util.find_spec(package) is None or needs_gpu > on_gpu:
            continue
        try:
            ms, memory, value, error = measure(function, inputs, exact, args.seconds)
            baseline = ms if name == BASELINE else baseline
            cells = f"{ms:.2f} {baseline / ms:.2f}x {memory:.0f} {value:.4f} {error:.1e}".split()
        except Exception as failure:  # the other rows are still worth having
            cells = [type(failure).__name__, *[""] * 4]
            if name.startswith("ours"):
                traceback.print_exc()
                has_run = False
        print_row(loss.__name__, case.replace(",", ", "), name, *cells)
        torch.cuda.empty_cache()
    return has_run


def time_one_step(case, device):
    """Of ``clip_loss`` alone, at a size that no dense loss can hold."""
    inputs = make_inputs(clip_loss, case, device)
    step(clip_loss, [inputs[0][:4096], inputs[1][:4096], inputs[2]])  # which compiles
    ms, memory, (value, _) = timed(functools.partial(step, clip_loss, inputs), device != "cpu")
    cells = f"{ms:.0f}", "", f"{memory:.0f}", f"{value:.4f}", ""
    print_row("clip_loss", case.replace(",", ", "), "ours", *cells)


def main(args):
    if args.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device. To try the script, pass --device cpu.")
    name = "CPU" if args.device == "cpu" else torch.cuda.get_device_name()
    print(f"\n{name}; torch {torch.__version__}\n")
    columns = ["loss", "case", "contender", "ms", "speed-up", "MiB", "value", "gradient error"]
    print_row(*columns)
    print_row(*["---"] * len(columns))
    have_run = [compare(loss, c, args) for loss in (clip_loss, siglip_loss) for c in args.cases]
    if args.huge_case:
        time_one_step(args.huge_case, args.device)
    if not all(have_run):
        raise SystemExit("A loss of ours failed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cases", nargs="*", default=CASES, help="batch x width, and the dtype")
    parser.add_argument("--huge-case", default="1048576x512,bfloat16", help="'' for none")
    parser.add_argument("--only", nargs="+", help="contenders; dense-compiled runs only if named")
    parser.add_argument("--seconds", type=float, default=0.5, help="timing for each contender")
    main(parser.parse_args())
