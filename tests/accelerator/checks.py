"""Data and assertions for a task on a rank of a ``DevicePool``, or in one CPU process."""

import contextlib
import warnings

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from lightning_gather.compat import get_rank, get_world_size
from tests import simulator
from tests.accelerator.pool import own_device


def splits(rows):
    """Each rank's number of rows: even, uneven, and with an empty rank."""
    return [(rows,)] if get_world_size() == 1 else [(rows // 2,) * 2, (rows - 3, 3), (0, rows)]


def own_part(rows, split):
    start = sum(split[: get_rank()])
    return rows[start : start + split[get_rank()]]


def on_device(data):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(own_device()), data)


def on_host(data):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), data)


def assert_near(actual, expected, tolerance=1e-5, label=""):
    """Nested data is equal, and each tensor is within ``tolerance`` of the expected one's norm."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), label
        for key in expected:
            assert_near(actual[key], expected[key], tolerance, f"{label}/{key}")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_near(*pair, tolerance, f"{label}/{index}")
    elif isinstance(expected, torch.Tensor | float):
        actual, expected = (_widened(each) for each in (actual, expected))
        assert actual.shape == expected.shape, (label, actual.shape, expected.shape)
        error = float((actual - expected).norm() / expected.norm().clamp_min(1e-30))
        assert error <= tolerance, f"{label}: relative error {error:.3g}"
    else:
        assert np.array_equal(actual, expected), (label, actual, expected)


def _widened(value):
    value = torch.as_tensor(value).detach().cpu()
    return value.to(torch.promote_types(value.dtype, torch.float64))


@contextlib.contextmanager
def host_waits():
    """A list that, after the block, says where the host waited for the device."""
    waits = []
    if own_device().type == simulator.NAME:
        with simulator.counting() as seen:
            yield waits
        waits += map(repr, seen.waits)
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield waits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    syncs = [each for each in caught if "synchronizing CUDA operation" in str(each.message)]
    waits += [f"{each.filename}:{each.lineno}" for each in syncs]


def waits_in(step):
    """The waits of a second call, since the first may probe the device or compile a kernel."""
    step()
    with host_waits() as waits:
        step()
    return waits
