"""The modules that an encoder uses are found wherever they are kept."""

import types
import warnings

import pytest
import torch
from torch import nn

from lightning_gather.losses import chunked_forward
from tests.checks import assert_close, recorded_calls


def make_tower():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.2)).double()


def hidden(module):
    """A function that calls ``module``, which no search of its variables can find."""
    holder = types.ModuleType("holder")
    holder.module = module
    return lambda *args: holder.module(*args)


def in_a_long_list(towers):
    return lambda batch: sum(tower(batch) for tower in towers)


class Unregistered(nn.Module):
    def __init__(self, towers):
        super().__init__()
        self.towers = towers

    def forward(self, batch):
        return in_a_long_list(self.towers)(batch)


@pytest.mark.parametrize(
    "reach", [in_a_long_list, Unregistered, lambda towers: hidden(in_a_long_list(towers))]
)
def test_each_of_17_towers_advances_once_and_replays_in_its_mode(reach):
    results = []
    for is_chunked in (True, False):
        torch.manual_seed(1)
        towers, batch = [make_tower() for _ in range(17)], torch.randn(8, 3).double()
        encoder, model = reach(towers), nn.ModuleList(towers)
        if is_chunked:
            output = chunked_forward(encoder, batch, chunk_size=4)
        else:
            output = torch.cat([encoder(chunk) for chunk in batch.split(4)])
        model.eval()
        gradients = torch.autograd.grad(output.sin().sum(), list(model.parameters()))
        assert towers[-1][1].num_batches_tracked == 2
        results.append((gradients, dict(model.state_dict())))
    assert_close(*results)
    assert not nn.modules.module._global_forward_pre_hooks


def test_compiled_code_compiles_once_and_takes_chunk_modules():
    tower, graphs = make_tower(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    encoder = hidden(torch.compile(lambda batch: tower(batch), backend=backend, fullgraph=True))
    for named in (tower, [tower], nn.ModuleDict({"tower": tower})):
        output = chunked_forward(
            encoder, torch.randn(8, 3).double(), chunk_size=4, chunk_modules=named
        )
        output.sum().backward()
    assert (tower[1].num_batches_tracked, len(graphs)) == (6, 1)
    with pytest.raises(TypeError, match="chunk_modules must hold modules, but got a str"):
        chunked_forward(encoder, torch.randn(8, 3), chunk_size=4, chunk_modules=["tower"])


class Communicating(nn.SyncBatchNorm):
    def forward(self, batch):  # the real one needs a GPU
        return batch * self.weight


def call_a_hidden_module_that_communicates():
    module, batch = Communicating(3), torch.ones(4, 3)
    with pytest.warns(UserWarning, match="Name it in chunk_modules"):
        chunked_forward(hidden(module), batch, chunk_size=2)
    with warnings.catch_warnings(), recorded_calls() as calls:
        warnings.simplefilter("error")
        chunked_forward(hidden(module), batch, chunk_size=2, chunk_modules=module)
    return len(calls)


def test_chunk_modules_makes_the_ranks_agree(ranks):
    assert ranks.run(call_a_hidden_module_that_communicates) == [1] * 3
