import pytest
import torch

from tests import simulator
from tests.accelerator.pool import DevicePool
from tests.ranks import RankPool


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = RankPool(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """Ranks on the simulated accelerator."""
    if not simulator.IS_SUPPORTED:
        pytest.skip(simulator.NEEDS)
    pool = DevicePool(tmp_path_factory.mktemp("simulated"), simulator.NAME)
    yield pool
    pool.close()


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=30, help="random runs in the differential test")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
