"""Flat inputs and outputs with many parts, as real encoders have them."""

import random

import pytest
import torch
from torch import nn

from lightning_gather.losses import chunked_forward
from tests.checks import assert_close
from tests.tiny_models import save_bert

pytestmark = pytest.mark.filterwarnings("error:chunked_forward")


def assert_same_step(model, actual, expected, tolerance=1e-9):
    weights = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad((x * weights).sum(), list(model.parameters()), allow_unused=True)
        for x in (actual, expected)
    ]
    assert_close((actual, gradients[0]), (expected, gradients[1]), tolerance)


@pytest.mark.parametrize("has_end", [False, True])
def test_an_embedding_bag(has_end):
    bag, draw = nn.EmbeddingBag(9, 3, mode="sum", include_last_offset=has_end), random.Random(0)
    for rows in (1, 2, 5, 12) * 3:
        counts = torch.tensor([draw.randint(0, 2) for _ in range(rows)])
        ids, weights = torch.randint(9, (counts.sum(),)), torch.randn(counts.sum()).double()
        offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])[: rows + has_end]
        lengths = {"input": counts, "per_sample_weights": counts.tolist()}
        actual = chunked_forward(
            bag.double(),
            ids,
            offsets,
            weights,
            chunk_size=draw.randint(1, 5),
            chunk_lengths=lengths,
        )
        assert_same_step(bag, actual, bag(ids, offsets, weights))


@pytest.mark.parametrize("side", ["right", "left"])
def test_qwen2_vl_with_none_one_or_two_images_in_a_row(side):
    transformers = pytest.importorskip("transformers", "5")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 20}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"bos_token_id": 0, "eos_token_id": 0},
        vision_config=vision,
        image_token_id=19,
        vision_start_token_id=18,
    )
    model = transformers.Qwen2VLModel(config).double().train()
    images = [[(1, 2, 4)], [], [(1, 4, 4), (1, 2, 2)], [], [(1, 2, 2)], [], [(1, 6, 2)]]
    patches = [[t * h * w for t, h, w in grids] for grids in images]
    rows = [[x for n in own for x in (18, *[19] * (n // 4))] + [3, 7] for own in patches]
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, 0, side)
    inputs = {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "mm_token_type_ids": (ids == 19).int(),
        "pixel_values": torch.randn(sum(map(sum, patches)), 3 * 2 * 2 * 2).double(),
        "image_grid_thw": torch.tensor([grid for grids in images for grid in grids]),
        "use_cache": False,
    }
    actual = chunked_forward(
        model,
        **inputs,
        chunk_size=2,
        chunk_mask="attention_mask",
        chunk_lengths={
            "pixel_values": list(map(sum, patches)),
            "image_grid_thw": [*map(len, images)],
        },
        chunk_output="last_hidden_state",
        chunk_pad_value=0,
    )
    expected = model(**inputs).last_hidden_state * (ids != 0)[..., None]
    assert_same_step(model, actual, expected, 1e-4)  # its norms and positions are in float32


def test_a_sentence_transformer(tmp_path):
    kind = pytest.importorskip("sentence_transformers").SentenceTransformer
    model = kind(save_bert(tmp_path), device="cpu").double().train()
    features = model.preprocess(["a", "one more text", "two", "the longest of them all", "b c"])
    options = {"chunk_size": 2, "chunk_mask": "attention_mask"}
    pooled = chunked_forward(model, features, **options, chunk_output="sentence_embedding")
    whole = chunked_forward(model, features, **options, chunk_pad_value=0)
    expected = model(dict(features))
    expected["token_embeddings"] = (
        expected["token_embeddings"] * features["attention_mask"][..., None]
    )
    assert whole.keys() == expected.keys()
    for key in ("input_ids", "attention_mask", "token_embeddings", "sentence_embedding"):
        assert_close(whole[key], expected[key])
    assert_same_step(model, pooled, expected["sentence_embedding"])
