"""Time metrics under fuse_sync, beside stock torchmetrics and torcheval.

python examples/benchmarks/metric_sync.py [--cases five retrieval detection]
"""

import argparse
import functools

import harness
import torch
import torch.distributed as dist
import torchmetrics
from torchmetrics import classification
from torchmetrics.detection import MeanAveragePrecision
from torchmetrics.retrieval import RetrievalMAP

from lightning_gather.metrics import fuse_sync

with harness.peers():
    import torcheval.metrics
    from torcheval.metrics.toolkit import sync_and_compute_collection

# torchmetrics' names, and torcheval's
FIVE = {
    "BinaryAccuracy": "BinaryAccuracy",
    "BinaryPrecision": "BinaryPrecision",
    "BinaryF1Score": "BinaryF1Score",
    "BinaryAUROC": "BinaryAUROC",
    "BinaryAveragePrecision": "BinaryAUPRC",
}


def five(**options):
    return torchmetrics.MetricCollection([getattr(classification, x)(**options) for x in FIVE])


def five_of_torcheval(batch):
    metrics = {name: getattr(torcheval.metrics, theirs)() for name, theirs in FIVE.items()}

    def step():
        for metric in metrics.values():
            metric.reset().update(*batch)
        return sync_and_compute_collection(metrics)

    return step


def after_updates(metric, batches):
    """A step that is the last update and `compute`. Lists do not grow from step to step."""
    for batch in batches[:-1]:
        metric.update(*batch)
    members = [each for each in metric.modules() if isinstance(each, torchmetrics.Metric)]
    lists = [
        (member, name, len(state))
        for member in members
        for name, state in member.metric_state.items()
        if isinstance(state, list)
    ]

    def step():
        for member, name, length in lists:
            del getattr(member, name)[length:]
        metric.update(*batches[-1])
        return metric.compute()

    return step


def scenes(count):
    def objects(number):
        corners = 50 * torch.rand(number, 2)
        boxes = torch.cat([corners, corners + 60], 1)
        return {"boxes": boxes, "labels": torch.randint(3, (number,))}

    guesses = [objects(8) | {"scores": torch.rand(8)} for _ in range(count)]
    return guesses, [objects(4) for _ in range(count)]


def compare(name, make, batches, seconds, peer=None):
    as_step = functools.partial(after_updates, batches=batches)
    steps = {"ours": as_step(fuse_sync(make())), "stock": as_step(make())}
    if peer:
        steps["torcheval"] = peer
    ours, *others = (step() for step in steps.values())
    for other in others:
        torch.testing.assert_close(other, ours, check_dtype=False, atol=1e-3, rtol=0)
    steps["local"] = as_step(make(sync_on_compute=False))
    times = harness.time_in_turns(steps, seconds)

    def cell(contender):
        if contender not in times:
            return "-"
        return f"{times[contender]:.1f} ({times[contender] / times['ours']:.1f}x)"

    ours, local = f"{times['ours']:.2f}", f"{times['local']:.2f}"
    harness.print_row([name, ours, cell("stock"), cell("torcheval"), local])


def time_five(args):
    batch = torch.rand(args.rows, dtype=torch.float64), torch.arange(args.rows) % 2
    name = f"five binary metrics, {args.rows} rows a rank"
    compare(name, five, [batch], args.seconds, five_of_torcheval(batch))


def time_retrieval(args):
    batches = [
        (torch.rand(32, dtype=torch.float64), torch.randint(2, (32,)), torch.randint(20, (32,)))
        for _ in range(args.updates)
    ]
    name = f"RetrievalMAP, {args.updates} updates of 32 rows, 20 queries"
    compare(name, RetrievalMAP, batches, args.seconds)


def time_detection(args):
    batches = [scenes(5) for _ in range(max(1, args.images // dist.get_world_size() // 5))]
    compare(
        f"MeanAveragePrecision, {args.images} images", MeanAveragePrecision, batches, args.seconds
    )


CASES = {"five": time_five, "retrieval": time_retrieval, "detection": time_detection}


def run(args):
    columns = ["one update and compute", "fuse_sync, ms", "stock, ms", "torcheval, ms"]
    harness.print_heading(["torch", "torchmetrics", "torcheval"], [*columns, "no sync, ms"])
    for case in args.cases:
        CASES[case](args)


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", type=int, default=256, help="for the five metrics, on each rank")
    parser.add_argument("--updates", type=int, default=100, help="for RetrievalMAP, on each rank")
    parser.add_argument("--images", type=int, default=500, help="on all ranks together")
    parser.add_argument("--seconds", type=float, default=5, help="timing for each metric")
    return parser.parse_args(argv)


if __name__ == "__main__":
    harness.launch(run, parse())
