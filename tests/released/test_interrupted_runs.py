"""What a release left of a run on two ranks goes on to the same end."""

import pathlib
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.checks import assert_close
from tests.released.interrupted import DATA, PREDICTED, fit, predict

FOLDERS = pytest.mark.parametrize(
    "folder", sorted(pathlib.Path(__file__).parent.glob("*/two-ranks")), ids=lambda x: x.parent.name
)


@FOLDERS
@pytest.mark.parametrize("data", DATA)
def test_training_resumes_in_mid_epoch(ranks, folder, data):
    for weights in ranks.run(fit, data, folder / f"{data}.ckpt", world=2):
        assert_close(weights, torch.load(folder / f"{data}.pt"))


@FOLDERS
@pytest.mark.skipif(np.__version__ < "2", reason="holds arrays of numpy 2")
def test_a_prediction_resumes(ranks, folder, tmp_path):
    shutil.copytree(folder / "ids.parquet.resume", tmp_path / "ids.parquet.resume")
    assert ranks.run(predict, tmp_path, 20, world=2) == [[12, 13, 16, 17], [14, 15, 18, 19]]
    assert ranks.run(predict, tmp_path, world=2)[0][0] == 20
    assert pq.read_table(tmp_path / "ids.parquet")["id"].to_pylist() == list(range(PREDICTED))
