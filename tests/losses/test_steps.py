"""Stand-in steps and the weights of exact training."""

import torch
import torch.distributed as dist

from lightning_gather import losses
from lightning_gather._comm import StepState, use_step
from tests.checks import assert_close
from tests.losses.cases import LOSSES, Case, arguments_for, densely, own_part, value_and_gradients

SPLIT, NEGATIVE_SPLIT = (5, 0, 3), (1, 0, 3)


def weighted_step(case):
    """Rank 1 stands in with the whole batch. The weight is only known after the forward pass."""
    rows = SPLIT[dist.get_rank()]

    def weighted(**arguments):
        with use_step(StepState(is_stand_in=not rows)) as step:
            loss = getattr(losses, case.loss)(**arguments)
        step.loss_weight = rows * len(SPLIT) / sum(SPLIT)
        return loss * step.loss_weight

    return value_and_gradients(weighted, (own_part(case) if rows else case).arguments)


def weighted_steps(cases):
    return [weighted_step(case) for case in cases]


def test_a_weighted_step_with_a_stand_in_averages_to_one_process(ranks):
    cases = [Case(x, arguments_for(x, 8, negatives=4), SPLIT, NEGATIVE_SPLIT) for x in LOSSES]
    for case, *by_rank in zip(cases, *ranks.run(weighted_steps, cases), strict=True):
        for name, expected in densely(case).items():
            first, stand_in, last = (result[name] for result in by_rank)
            assert (stand_in == 0).all()
            joined = torch.cat([first, last]) if expected.ndim else first + last
            assert_close(joined / 3, expected)
