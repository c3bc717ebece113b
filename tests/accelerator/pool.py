"""Ranks that each have an accelerator, simulated or real, and what a task needs on them."""

import contextlib
import os

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_gather.strategies import GatherDDPStrategy
from tests import simulator
from tests.ranks import GROUP_TIMEOUT, RankPool
from tests.trainers import STRATEGIES

# The world's backend in each setup, where {ccl} is NCCL or its simulation.
SETUPS = {
    "side": "{ccl}",  # with the gloo group beside it that our strategy makes
    "alone": "{ccl}",  # as under stock DDP; also for tasks that make a Trainer
    "bound": "{ccl}",  # alone, and bound to a `device_id`
    "both": "cpu:gloo,{device}:{ccl}",
    "gloo": "gloo",  # device tensors pass through the host
    "single": None,  # one process with no group
    "mps": None,  # the same, on a simulated device that lacks what Apple's MPS lacks
}
_LIKE_MPS = {"float64": False, "half_products": False, "stable_logaddexp": False}

_device = torch.device("cpu")


def own_device():
    """This rank's accelerator, or the CPU outside the pool."""
    return _device


class DevicePool:
    """Runs a module-level function on ranks of ``device_type``, and returns the results by rank.

    Return CPU tensors from a task, since the tests' own process has no ``sim`` device.
    """

    def __init__(self, folder, device_type, size=2):
        self.device_type = device_type
        self.fall_back = None  # why every task runs on one rank, if it does
        self._ranks = RankPool(folder, size, join=_join)
        self._laptop = RankPool(folder, size=1, join=_join)  # the package remembers what it probed

    def run(self, task, *args, setup="side", world=2, **kwargs):
        ccl = "nccl" if self.device_type == "cuda" else simulator.BACKEND
        backend = SETUPS[setup] and SETUPS[setup].format(ccl=ccl, device=self.device_type)
        options = {
            "world": world if backend and not self.fall_back else 1,
            "world_backend": (self.device_type, backend, setup == "bound"),
        }
        pool = self._laptop if setup == "mps" else self._ranks
        return pool.run(_run_in, setup, task, args, kwargs, **options)

    def fall_back_unless(self, probe):
        """Run all later tasks on one rank, if two cannot run this one."""
        try:
            self.run(probe, setup="alone")
        except (AssertionError, RuntimeError, OSError) as error:
            cause = " ".join(str(error).splitlines()[-3:])
            self.fall_back = f"fell back to ONE rank, since two cannot share this device: {cause}"

    def close(self):
        self._ranks.close()
        self._laptop.close()


def device_trainer(strategy="ours", precision="32-true", **options):
    """A Trainer on this rank's device. ``strategy`` is "ours", "stock", or a strategy."""
    options = {
        "accelerator": _accelerator(),
        "devices": 1 if _device.type == "cpu" else [_device.index],
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "max_epochs": 1,
    } | options
    plugins = [OneRankANode()]
    if precision.endswith("mixed"):  # for this device, and with a scale that skips no first step
        scaler = torch.amp.GradScaler(_device.type, 2.0**8) if precision == "16-mixed" else None
        plugins.append(MixedPrecision(precision, _device.type, scaler))
    else:
        options["precision"] = precision
    if not dist.is_initialized():
        return L.Trainer(strategy=SingleDeviceStrategy(_device), plugins=plugins, **options)
    if isinstance(strategy, str):
        strategy = STRATEGIES[strategy](timeout=GROUP_TIMEOUT)
    return L.Trainer(strategy=strategy, plugins=plugins, num_nodes=dist.get_world_size(), **options)


class OneRankANode(LightningEnvironment):
    """Adopts the live process group, and lets all ranks name the same device."""

    creates_processes_externally = True

    def local_rank(self):
        return 0

    def node_rank(self):
        return dist.get_rank() if dist.is_initialized() else 0


class SimAccelerator(Accelerator):
    setup_device = teardown = lambda *_: None
    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda devices: [_device])
    auto_device_count = is_available = staticmethod(lambda: 1)
    name = staticmethod(lambda: simulator.NAME)


def _accelerator():
    return {"cpu": CPUAccelerator, "cuda": CUDAAccelerator, "sim": SimAccelerator}[_device.type]()


def _join(rank, world, setting, store):
    global _device
    device_type, backend, is_bound = setting
    if dist.is_initialized():
        dist.destroy_process_group()
    _device = _take_gpu(rank) if device_type == "cuda" else _take_simulator()
    if rank < world and backend is not None:
        device_id = _device if is_bound else None
        dist.init_process_group(backend, store, GROUP_TIMEOUT, world, rank, device_id=device_id)


def _take_simulator():
    device = simulator.install()
    # DDPStrategy builds DDP under a CUDA stream on every device but the CPU.
    torch.cuda.Stream, torch.cuda.stream = torch.sim.Stream, torch.sim.stream
    return device


def _take_gpu(rank):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if rank >= torch.cuda.device_count():  # NCCL lets ranks share a GPU if they seem to be apart
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    if torch.cuda.device_count() == 1:
        os.environ.update({f"NCCL_{path}_DISABLE": "1" for path in ("P2P", "SHM", "IB")})
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _run_in(setup, task, args, kwargs):
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(True))  # as in a new process
        if setup == "side":
            stack.enter_context(_side_group())
        stack.enter_context(simulator.with_traits(**_LIKE_MPS if setup == "mps" else {}))
        return task(*args, **kwargs)


@contextlib.contextmanager
def _side_group():
    strategy = GatherDDPStrategy(
        accelerator=_accelerator(),
        parallel_devices=[_device],
        cluster_environment=OneRankANode(),
        timeout=GROUP_TIMEOUT,
    )
    strategy.num_nodes = dist.get_world_size()
    strategy.setup_environment()
    try:
        yield
    finally:
        strategy.teardown()
