"""Each test here runs twice: on the simulator, and under ``pytest -m gpu`` on CUDA and NCCL."""

import pytest
import torch
import torch.distributed as dist

from tests.accelerator.pool import DevicePool, own_device


@pytest.fixture(params=["simulated", pytest.param("gpus", marks=pytest.mark.gpu)])
def devices(request, record_property):
    pool = request.getfixturevalue(request.param)
    if pool.fall_back:
        record_property("fall_back", pool.fall_back)  # for examples/benchmarks/gpu_report.py
    return pool


@pytest.fixture(scope="session")
def gpus(tmp_path_factory):
    """Two ranks, which share the GPU if there is only one. If NCCL refuses that, one rank."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    pool = DevicePool(tmp_path_factory.mktemp("gpus"), "cuda")
    if torch.cuda.device_count() == 1:
        pool.fall_back_unless(_add_up_ranks)
    yield pool
    pool.close()


def _add_up_ranks():
    total = torch.ones(1, device=own_device())
    dist.all_reduce(total)
    assert total.item() == 2
