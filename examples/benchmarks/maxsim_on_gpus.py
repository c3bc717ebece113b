"""maxsim_loss beside a dense loss under bfloat16 autocast: timed on one GPU, or estimated.

python examples/benchmarks/maxsim_on_gpus.py [--estimate] [--cases PAIRS,32x180,RANKS ...]

`--estimate` needs no GPU, and prices one rank's operations as cost_model.py does. A timing leaves
out the cases with several ranks. The width is 128, and the masks are on the device.
"""

import argparse
import contextlib
import importlib.util
import statistics
from unittest import mock

import torch
from dense_losses import local_maxsim_loss
from gpu_losses import print_row, timed

from lightning_gather._similarity import _choice
from lightning_gather.losses import maxsim_loss

WIDTH = 128
CASES = ["128,32x180,1", "512,32x180,1", "128,32x180,8", "1024,32x180,8", "256,32x1030,8"]
TRITON_SLOWDOWN = 2  # assumed, of the products in our kernel against cuBLAS's


def make_step(loss, rows, lengths, device):
    """It gives the loss. Texts have from half of their length to all of it."""
    torch.manual_seed(0)
    tokens = [torch.randn(rows, n, WIDTH).to(device).requires_grad_() for n in lengths]
    masks = [
        (torch.arange(n) < torch.randint(n // 2, n, (rows, 1)) + 1).to(device) for n in lengths
    ]
    scale = torch.ones((), device=device, requires_grad=True)

    def step():
        with torch.autocast(device.type, torch.bfloat16):
            value = loss(*tokens, scale, query_mask=masks[0], document_mask=masks[1])
        torch.autograd.grad(value, [*tokens, scale])
        return value.detach()

    return step


def contenders():
    """Each one's loss, and whether it takes Triton's kernels."""
    found = {"dense": (local_maxsim_loss, False), "ours, torch": (maxsim_loss, False)}
    return found | ({"ours": (maxsim_loss, True)} if importlib.util.find_spec("triton") else {})


def measure(loss, takes_triton, pairs, lengths, ranks, device):
    """The time in ms, the memory and the loss."""
    step, on_gpu = make_step(loss, pairs, lengths, torch.device(device)), device != "cpu"
    without_triton = mock.patch.object(_choice, "has_triton", return_value=False)
    with contextlib.nullcontext() if takes_triton else without_triton:
        step()  # which compiles
        times, memory, values = zip(*(timed(step, on_gpu) for _ in range(7)), strict=True)
    return statistics.median(times), f"{memory[-1]:.0f}", f"{values[-1]:.4f}"


def estimate(loss, takes_triton, pairs, lengths, ranks, _):
    """The time in ms, the launches and the host's waits. No padding counts as skipped."""
    import cost_model
    import cost_tracing

    def takes(*_):
        return takes_triton

    with (
        # A traced Triton program writes no winners, so nothing may be indexed by them.
        mock.patch.object(cost_tracing, "COMPUTED_BYTES", 2**17),
        cost_tracing.simulated_rank(ranks, side_group=True) as device,
        cost_tracing.triton_launches() if takes_triton else contextlib.nullcontext(),
        mock.patch.multiple(_choice, has_triton=takes, passes_check=takes),
    ):
        seen = cost_tracing.trace(make_step(loss, pairs // ranks, lengths, device))
    seconds = cost_model.total_seconds(seen.records, ranks)
    if takes_triton:  # the trace knows only the bytes of a Triton program
        operations = 2 * pairs * (pairs // ranks) * lengths[0] * lengths[1] * WIDTH
        seconds += TRITON_SLOWDOWN * operations / cost_model.PRODUCT_RATES[2]
    return 1000 * seconds, str(len(seen.launches)), str(len(seen.waits))


def main(args):
    if not args.estimate and args.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device. Pass --estimate, or --device cpu.")
    print("\nEstimates for H100s\n" if args.estimate else f"\nMeasured on {args.device}\n")
    details = ["launches", "waits"] if args.estimate else ["MiB", "value"]
    print_row("pairs, tokens, ranks", "contender", "ms", "dense / this", *details)
    print_row(*["---"] * 6)
    for case in args.cases:
        pairs, lengths, ranks = case.split(",")
        sizes = int(pairs), [*map(int, lengths.split("x"))], int(ranks), args.device
        times = []
        for name, contender in contenders().items() if args.estimate or ranks == "1" else ():
            ms, *cells = (estimate if args.estimate else measure)(*contender, *sizes)
            times.append(ms)
            print_row(case.replace(",", ", "), name, f"{ms:.2f}", f"{times[0] / ms:.2f}", *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--estimate", action="store_true")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cases", nargs="+", default=CASES, help="global pairs, tokens, ranks")
    main(parser.parse_args())
