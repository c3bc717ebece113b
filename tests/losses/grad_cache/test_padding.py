"""chunk_mask: rows of like length share a chunk, which loses its padding."""

import collections
import functools
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_gather.losses import chunked_forward
from tests.checks import assert_close, error_of, own_rows, the_same_error

masked = functools.partial(chunked_forward, chunk_mask="attention_mask")


class Encoding(collections.UserDict):
    """Like a tokenizer's output."""


class Encoder(nn.Module):
    """Its output depends on the order of the tokens and on their distances, but not on padding."""

    def __init__(self):
        super().__init__()
        self.table, self.shapes = nn.Embedding(10, 3, dtype=torch.float64), []

    def forward(self, input_ids, attention_mask, gain=1.0):
        self.shapes += [tuple(input_ids.shape)] * self.training  # the trial runs in eval mode
        assert input_ids.is_contiguous()
        mask = attention_mask.bool()[..., None]
        positions = (mask.cumsum(1) > 0).cumsum(1)
        return ((self.table(input_ids) * positions).sin() * mask).sum(1) * gain


def padded(lengths, width, side="right"):
    mask = (torch.arange(width) < torch.tensor(lengths, dtype=torch.long)[:, None]).long()
    if side == "left":
        mask = mask.flip(1)
    elif side == "anywhere":
        mask = mask[:, torch.randperm(width)]
    return Encoding(input_ids=torch.randint(10, mask.shape), attention_mask=mask)


def with_gradients(output, *inputs):
    weights = torch.arange(output.numel()).view_as(output)
    return output, torch.autograd.grad((output * weights).sum(), inputs)


@pytest.mark.parametrize("side", ["right", "left", "anywhere"])
def test_values_and_gradients_are_those_of_the_whole_batch(side):
    draw, encoder = random.Random(0), Encoder()
    for rows in (0, 1, 2, 5, 12, 13) * 3:
        tokens = padded([draw.randint(0, 8) for _ in range(rows)], draw.choice([8, 11]), side)
        gain = torch.randn(rows, 1, dtype=torch.float64, requires_grad=True)
        actual = masked(encoder, **tokens, gain=gain, chunk_size=draw.randint(1, 6))
        expected = encoder(**tokens, gain=gain)
        inputs = gain, encoder.table.weight
        assert_close(with_gradients(actual, *inputs), with_gradients(expected, *inputs))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("dtype", [torch.long, torch.bool, torch.float32])
def test_each_chunk_is_as_long_as_its_longest_row(side, dtype):
    encoder, tokens = Encoder(), padded([2, 7, 1, 6, 3], 9, side)
    tokens["attention_mask"] = tokens["attention_mask"].to(dtype)
    expected = encoder(**tokens)
    with torch.no_grad():
        by_key = masked(lambda batch: encoder(**batch["text"]), {"text": tokens}, chunk_size=2)
        by_position = masked(encoder, *tokens.values(), chunk_size=2)
    assert_close([by_key, by_position], [expected] * 2)
    assert encoder.shapes[1:] == [(2, 7), (2, 3), (1, 1)] * 2


def test_an_embedding_may_be_as_wide_as_a_chunk_is_long():
    encoder = Encoder()
    for lengths in ([3, 2], [3, 3, 3], [5, 3, 3, 2]):
        tokens = padded(lengths, 6)
        assert_close(masked(encoder, **tokens, chunk_size=2), encoder(**tokens))


@pytest.mark.parametrize("lengths", [[4, 1, 3], [2, 2, 2], [3]], ids=str)
def test_values_for_each_token_are_refused(lengths):
    def encode(input_ids, attention_mask):
        return {"pooled": attention_mask.sum(1), "states": input_ids[..., None] * 2.0}

    with pytest.raises(ValueError, match=r'output\["states"\] has values for each token.*Pool'):
        masked(encode, **padded(lengths, 4), chunk_size=2)


@pytest.mark.parametrize("side", ["right", "left", "anywhere"])
def test_a_pad_value_puts_tokens_back_into_their_columns(side):
    draw, table = random.Random(0), nn.Embedding(10, 9, dtype=torch.float64)

    def encode(input_ids, attention_mask):
        states = table(input_ids) * attention_mask.cumsum(1)[..., None]
        return {"states": states, "pooled": states.mul(attention_mask[..., None]).sum(1)}

    for rows in (0, 1, 2, 5, 12, 13) * 2:
        tokens = padded([draw.randint(0, 8) for _ in range(rows)], 8, side)
        actual = masked(encode, **tokens, chunk_size=draw.randint(1, 6), chunk_pad_value=-2)
        expected = encode(**tokens)
        states = expected["states"].masked_fill(tokens["attention_mask"][..., None] == 0, -2)
        assert_close(actual["pooled"], expected["pooled"])
        assert_close(*(with_gradients(x, table.weight) for x in (actual["states"], states)))


@pytest.mark.parametrize("lengths", [[3, 3], [3, 1], [1, 1, 1]], ids=str)
def test_a_number_for_each_token_is_told_from_an_embedding_of_that_width(lengths):
    def encode(input_ids, attention_mask):
        scores = input_ids * attention_mask * 1.0
        return scores, scores.sum(1, keepdim=True).repeat(1, max(lengths)), attention_mask

    tokens = padded(lengths, 3)
    scores, *others = encode(**tokens)
    expected = scores.masked_fill(tokens["attention_mask"] == 0, -1), *others
    if min(lengths) < 3:
        assert_close(masked(encode, **tokens, chunk_size=2, chunk_pad_value=-1), expected)
    assert_close(masked(encode, **tokens, chunk_size=2, chunk_output=1), others[0])


class Positional(nn.Module):
    """It counts positions from the first column, as BERT and GPT-2 do."""

    def __init__(self, marks_padding=False):
        super().__init__()
        self.table, self.places = nn.Embedding(10, 3), nn.Parameter(torch.randn(8, 3))
        self.dropout, self.marks_padding = nn.Dropout(0.0), marks_padding

    def forward(self, input_ids, attention_mask):
        states = self.dropout(self.table(input_ids) + self.places[: input_ids.shape[1]]).sin()
        return (states * (attention_mask.bool() ^ self.marks_padding)[..., None]).sum(1)


class FixedLength(Positional):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids.view(len(input_ids), 8), attention_mask)


@pytest.mark.parametrize(
    ("encoder", "side"),
    [
        (Positional(), "left"),
        (Positional(marks_padding=True), "right"),
        (Positional(marks_padding=True), "left"),
        (FixedLength(), "right"),
    ],
)
def test_an_encoder_that_needs_its_padding_keeps_it(encoder, side):
    encoder, tokens = encoder.double(), padded([2, 7, 1, 6, 3], 8, side)
    tokens["attention_mask"] ^= encoder.marks_padding
    expected = with_gradients(encoder(**tokens), encoder.places)
    with pytest.warns(UserWarning, match="keeps the padding") as warned:
        outputs = [masked(encoder, **tokens, chunk_size=2) for _ in range(3)]
    assert len(warned) == 1
    assert_close([with_gradients(output, encoder.places) for output in outputs], [expected] * 3)


def test_positions_that_start_at_zero_are_noticed_once_they_have_learned():
    encoder, tokens = Positional().double(), padded([2, 7, 1, 6, 3], 8, "left")
    encoder.places.data.zero_()
    masked(encoder, **tokens, chunk_size=2)
    encoder.places.data.normal_()
    with pytest.warns(UserWarning, match="keeps the padding"):
        assert_close(masked(encoder, **tokens, chunk_size=2), encoder(**tokens))


class Transformer(nn.Module):
    def __init__(self, pools_padding):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.table, self.layers = nn.Embedding(10, 4), nn.TransformerEncoder(layer, 1)
        self.pools_padding = pools_padding

    def forward(self, input_ids, attention_mask):
        states = self.layers(self.table(input_ids), src_key_padding_mask=attention_mask == 0)
        return (states if self.pools_padding else states * attention_mask[..., None]).sum(1)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_trial_takes_trainings_path_through_torchs_transformer():
    encoder, tokens = Transformer(pools_padding=True).double(), padded([2, 7, 1, 6, 3], 8)
    with pytest.warns(UserWarning, match="keeps the padding"):
        assert_close(masked(encoder, **tokens, chunk_size=2), encoder(**tokens))
    with torch.autocast("cpu"):
        masked(Transformer(pools_padding=False), **tokens, chunk_size=2)
    assert torch.backends.mha.get_fastpath_enabled()


def test_tokens_that_only_training_returns_come_back_in_their_columns():
    table, tokens = nn.Embedding(10, 3, dtype=torch.float64), padded([2, 5, 1], 8)

    def encode(input_ids, attention_mask):
        states = table(input_ids) * attention_mask[..., None]
        return (states.sum(1), states) if table.training else states.sum(1)

    assert_close(masked(encode, **tokens, chunk_size=3, chunk_pad_value=0), encode(**tokens))


@pytest.mark.parametrize("is_bound", [False, True])
def test_each_tower_behind_one_function_has_its_own_trial(is_bound):
    towers = {"query": Encoder(), "title": Encoder(), "body": Positional().double()}
    tokens = padded([2, 7, 1, 6, 3], 8, "left")

    def encode(name, **inputs):
        return towers[name](**inputs)

    calls = [[functools.partial(encode, name)] if is_bound else [encode, name] for name in towers]
    with pytest.warns(UserWarning, match="keeps the padding"):
        outputs = [masked(*call, **tokens, chunk_size=2) for call in calls]
    assert_close(outputs, [tower(**tokens) for tower in towers.values()])


def test_features_that_are_as_wide_as_one_batch_is_long_stay_whole():
    encoder, features = Encoder(), torch.randn(3, 8, dtype=torch.float64)

    def encode(features, **tokens):
        return encoder(**tokens) + features.sum(1, keepdim=True)

    batches = [padded([2, width, 1], width) for width in (6, 7, 8)]
    with pytest.warns(UserWarning, match="keeps the padding"):
        outputs = [masked(encode, features, **tokens, chunk_size=2) for tokens in batches]
    assert_close(outputs, [encode(features, **tokens) for tokens in batches])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_trial_leaves_no_trace(is_compiled):
    model, tokens, results = Positional(), padded([2, 7, 1, 6, 3], 8), []
    model.dropout.p, graphs = 0.5, []
    encoder = model
    if is_compiled:
        encoder = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for _ in range(3):  # the third has no trial
            torch.manual_seed(1)
            results.append((masked(encoder, **tokens, chunk_size=5), torch.rand(2)))
    assert_close(results[0], results[2], 0)
    assert model.dropout.training
    assert len(graphs) == is_compiled


@pytest.mark.parametrize(
    ("inputs", "name", "kind", "words"),
    [
        ({"mask": torch.ones(2, 2)}, "attention_mask", ValueError, r"not among .* \['mask'\]"),
        ({"mask": torch.ones(2, 2)}, torch.ones(2, 2), TypeError, "must be the name"),
        ({"mask": torch.ones(2, 1, 2, 2)}, "mask", ValueError, r"but got \(2, 1, 2, 2\)"),
        ({"src_key_padding_mask": torch.eye(2)}, "src_key_padding_mask", ValueError, "0 for tok"),
        ({"mask": None, "x": torch.ones(2)}, "mask", ValueError, "but got a NoneType"),
        ([{"mask": torch.ones(2, 2)}, {"mask": torch.ones(2, 3)}], "mask", ValueError, "names 2"),
    ],
)
def test_a_bad_mask_is_named(inputs, name, kind, words):
    with pytest.raises(kind, match=words):
        chunked_forward(lambda batch: batch, inputs, chunk_size=2, chunk_mask=name)


def encode_own_rows(encoder, tokens):
    own = {name: own_rows(x, (5, 0, 2)) for name, x in tokens.items()}
    options = {"chunk_size": 2, "chunk_group": dist.group.WORLD}
    output = masked(encoder, **own, **options)
    name = "mask" if dist.get_rank() == 1 else "attention_mask"
    error = error_of(masked, encoder, **own, **options, chunk_mask=name)
    return output.detach(), [rows for rows, _ in encoder.shapes], error


def test_ranks_that_agree_on_the_chunks(ranks):
    encoder, tokens = Encoder(), padded([2, 7, 1, 6, 3, 1, 4], 9)
    outputs, sizes, errors = zip(*ranks.run(encode_own_rows, encoder, tokens), strict=True)
    assert_close(torch.cat(outputs), encoder(**tokens))
    assert sizes == ([2, 2, 1], [0, 0, 0], [1, 1, 0])
    assert "rank 1: chunk_mask='mask' is not among" in the_same_error(errors, ValueError)


def encode_beside_a_joined_layer(encoder, tokens):
    encoder.dropout._joins_ranks = True  # as the strategy marks BatchNorm
    own = {name: own_rows(x, (3, 1, 1)) for name, x in tokens.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return masked(encoder, **own, chunk_size=2).detach()


def test_a_trial_that_needs_no_peers_may_fail(ranks):
    encoder, tokens = FixedLength().double(), padded([2, 7, 1, 8, 3], 8)
    outputs = ranks.run(encode_beside_a_joined_layer, encoder, tokens)
    assert_close(torch.cat(outputs), encoder(**tokens))
