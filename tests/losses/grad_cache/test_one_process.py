"""chunked_forward in one process."""

import collections
import copy
import functools
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from lightning_gather.losses import CLIPLoss, chunked_forward
from tests.checks import assert_close, error_of


def one_chunk_after_another(encoder, batch, chunk_size):
    return torch.cat([encoder(chunk) for chunk in batch.split(chunk_size)])


def outcome(model, output):
    """Everything that a step leaves behind."""
    output.sin().sum().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return output, gradients, dict(model.state_dict()), torch.rand(3)


class Wrapper:
    def __init__(self, model):
        self.towers = {"left": model}

    def __call__(self, batch):
        return self.towers["left"](batch)


@pytest.mark.parametrize(
    "reach",
    [
        lambda model: model,
        lambda model: model.forward,
        lambda model: lambda batch: model(batch),
        lambda model: functools.partial(type(model).forward, model),
        Wrapper,
    ],
    ids=["module", "method", "closure", "partial", "object"],
)
def test_dropout_and_buffers_are_replayed_and_advance_once(reach):
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8, momentum=None), nn.Dropout(0.5), nn.Linear(8, 3)
    model, batch = nn.Sequential(*layers).double(), torch.randn(11, 4, dtype=torch.float64)
    nn.utils.parametrizations.spectral_norm(model[3], n_power_iterations=1)
    model[3].parametrizations.weight[0]._v.normal_()  # so that each iteration changes the weight
    outcomes = []
    for forward in (chunked_forward, one_chunk_after_another):
        own = copy.deepcopy(model)
        torch.manual_seed(1)
        outcomes.append(outcome(own, forward(reach(own), batch, chunk_size=4)))
        assert own[1].num_batches_tracked == 3
    assert_close(*outcomes)


def test_the_replay_ignores_what_changed_after_the_call():
    model = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5)).double()
    outcomes = []

    def encode(batch):
        return own(batch["x"] * batch["gain"] + torch.randn(batch["x"].shape))

    for forward in (functools.partial(chunked_forward, encode, chunk_size=5), encode):
        own = copy.deepcopy(model)
        torch.manual_seed(1)
        batch = {"x": torch.randn(5, 4, dtype=torch.float64), "gain": 1.0}
        torch.set_default_dtype(torch.float64)  # as in a step under precision="64-true"
        try:
            output = forward(batch)
        finally:
            torch.set_default_dtype(torch.float32)
        batch |= {"gain": 2.0, "embeddings": output}
        outcomes.append(outcome(own.eval(), output))
        assert not own[1].training
    assert_close(*outcomes)


def test_the_temperature_counts_once():
    model = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3), CLIPLoss()]).double()
    x, y = torch.randn(2, 9, 4, dtype=torch.float64)
    values = [
        model[2](model[0](x), model[1](y)),
        model[2](
            *(chunked_forward(*pair, chunk_size=3) for pair in ((model[0], x), (model[1], y)))
        ),
    ]
    assert_close(*[torch.autograd.grad(value, list(model.parameters())) for value in values])


class Encoding(collections.UserDict):
    """Like a tokenizer's output."""


Output = collections.namedtuple("Output", ["pooled", "scale", "missing"])


class TextEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Embedding(10, 3), nn.Parameter(torch.tensor(0.5))

    def forward(self, features, prompt, *, extras, mode):
        assert (type(features), prompt.shape, mode) == (Encoding, (3,), "query")
        hidden = self.table(features.pop("tokens")) * features["mask"][..., None] + prompt
        features["output"] = Output(hidden[:, 0] * extras[0], self.scale.exp(), None)
        return features


@pytest.mark.parametrize("rows", [0, 2, 7])
def test_nested_inputs_and_outputs(rows):
    model = TextEncoder().double()
    features = Encoding(tokens=torch.randint(10, (rows, 5)), mask=torch.rand(rows, 5) > 0.3)
    prompt, weights = (torch.randn(shape).double().requires_grad_() for shape in (3, (rows, 1)))
    results = []
    for forward in (functools.partial(chunked_forward, model, chunk_size=4), model):
        output = forward(features.copy(), prompt, extras=[weights], mode="query")
        assert (type(output), type(output["output"])) == (Encoding, Output)
        total = (output["output"].pooled.sin().sum() + 1) * output["output"].scale
        results.append((output, torch.autograd.grad(total, [prompt, weights, *model.parameters()])))
    assert_close(*results)


def test_one_chunk_of_activations_is_alive_at_a_time():
    layer, storages, alive = nn.Linear(4, 4), [], []

    def encode(batch):
        alive.append(sum(storage() is not None for storage in storages))
        hidden = layer(batch).tanh()
        storages.append(weakref.ref(hidden.untyped_storage()))
        return hidden[:, :1]

    chunked_forward(encode, torch.randn(12, 4), chunk_size=3).sum().backward()
    assert alive == [0] * 8


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_no_replay_without_a_gradient(mode):
    model, batch, sizes = nn.Linear(4, 3), torch.randn(7, 4), []
    model.requires_grad_(mode is not torch.enable_grad)
    expected = model(batch)
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with mode():
        output = chunked_forward(model, batch, chunk_size=3)
    assert_close(output, expected, 1e-6)
    assert (sizes, output.requires_grad) == ([3, 3, 1], False)


def test_under_autocast_the_chunks_add_up_in_float32():
    model = nn.Linear(1, 1, bias=False)
    with torch.autocast("cpu", torch.bfloat16):
        output = chunked_forward(model, torch.ones(260, 1), chunk_size=1)
        assert torch.is_autocast_cache_enabled()
    output.sum().backward()
    assert (output.dtype, model.weight.grad) == (torch.bfloat16, 260)  # bfloat16 stops at 256


def test_outputs_keep_a_half_dtype_that_is_not_autocasts():
    with torch.autocast("cpu", torch.bfloat16):
        output = chunked_forward(torch.Tensor.half, torch.ones(3), chunk_size=2)
    assert_close(output, torch.ones(3).half())


def test_autograd_works_while_an_encoders_error_is_handled():
    model = nn.Linear(4, 1)
    error = error_of(chunked_forward, model, torch.ones(3, 5), chunk_size=2)
    model(torch.ones(3, 4)).sum().backward()
    assert "shapes cannot be multiplied" in str(error)
    assert_close(model.weight.grad, torch.full((1, 4), 3.0))


def test_a_compiled_encoder_in_a_compiled_step():
    model, batch = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.randn(8, 4)
    plain = copy.deepcopy(model)
    encoder = torch.compile(model, backend="aot_eager")
    step = torch.compile(lambda x: chunked_forward(encoder, x, chunk_size=4), backend="aot_eager")
    expected = outcome(plain, one_chunk_after_another(plain, batch, 4))
    assert_close(outcome(model, step(batch))[:3], expected[:3], 1e-5)


@pytest.mark.parametrize(
    ("encoder", "arguments", "kind", "words"),
    [
        (torch.sin, {"chunk_size": 0}, ValueError, "chunk_size must be a positive int"),
        (torch.sin, {"chunk_size": 2.0}, ValueError, "chunk_size must be a positive int"),
        (torch.sin, {"chunk_dim": 1}, TypeError, "no option chunk_dim"),
        (torch.sin, {"input": ["text"]}, ValueError, "needs a tensor with rows"),
        (torch.sin, {"chunk_pad_value": 0}, ValueError, "chunk_pad_value needs chunk_mask"),
        (torch.sin, {"chunk_pad_value": "0"}, TypeError, "chunk_pad_value must be a number"),
        (torch.sin, {"chunk_output": ["a"]}, TypeError, "chunk_output must be one key"),
        (torch.sin, {"chunk_output": "a"}, ValueError, "the encoder returns a Tensor"),
        (dict, {"chunk_output": "a"}, ValueError, r"not in .* which has \['input'\]"),
        (torch.sin, {"chunk_lengths": [5]}, TypeError, "chunk_lengths must map"),
        (torch.sin, {"chunk_lengths": {"x": [5]}}, ValueError, "is not among"),
        (torch.sin, {"chunk_lengths": {"input": [6, -1]}}, ValueError, "an int of 0 or more"),
        (torch.sin, {"chunk_lengths": {"input": [2, 2]}}, ValueError, r"up to 4.* \(5, 3\)"),
        (
            dict,
            {"x": torch.ones(1), "chunk_lengths": {"input": [2, 3], "x": [1]}},
            ValueError,
            r"one count for each row.* \[1, 2\]",
        ),
        (None, {}, TypeError, "encoder must be callable"),
        (lambda input: {"mean": input.mean()}, {}, ValueError, r'join .* output\["mean"\]'),
        (lambda input: [input] * len(input), {}, ValueError, "cannot join the encoder's output:"),
        (lambda input: (input, object()), {}, ValueError, r"join .* output\[1\]"),
    ],
)
def test_errors_name_their_cause(encoder, arguments, kind, words):
    with pytest.raises(kind, match=words):
        chunked_forward(encoder, **{"input": torch.randn(5, 3), "chunk_size": 2} | arguments)


def test_packed_tokens_get_a_warning_and_a_single_sample_none():
    table = nn.Embedding(10, 3)

    def pool_each(tokens, lengths):
        return torch.stack([states.mean(0) for states in table(tokens)[0].split(lengths)])

    tokens = torch.randint(10, (1, 40))
    for encoder, *arguments in (
        (pool_each, tokens, [30, 4, 6]),
        (table, tokens),
        (lambda x: table(x).mean(1), tokens.repeat(1, 100)),
    ):
        with pytest.warns(UserWarning, match="split nothing"):
            chunked_forward(encoder, *arguments, chunk_size=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        chunked_forward(lambda x: table(x).mean(1), tokens, chunk_size=2)
        chunked_forward(nn.Linear(40, 40), tokens.float(), chunk_size=2)


@pytest.mark.parametrize("generator", [random, np.random], ids=["Python", "numpy"])
def test_the_replay_repeats_the_draws_of_other_libraries(generator):
    generator.seed(0)
    *draws, following = (generator.random() for _ in range(4))
    generator.seed(0)
    rows = torch.ones(3, dtype=torch.float64, requires_grad=True)
    output = chunked_forward(lambda x: x * x.new_tensor(generator.random()), rows, chunk_size=1)
    output.sum().backward()
    assert rows.grad.tolist() == draws
    assert generator.random() == following
