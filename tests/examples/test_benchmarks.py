"""Each benchmark runs at a tiny size. Most check their results against the peers' on the way."""

import re

import pytest

from tests.examples.scripts import EXAMPLES, run_on_this_rank

TINY = {
    "batch_norm": "--cases 2x8 --steps 3 --rounds 1",
    "chunked_forward": "--batch 8 --length 4 --width 8 --chunk-sizes 2 --seconds 0",
    "clip_loss": "--sizes 64x8 --memory-size 64x8 --seconds 0",
    "evaluation": "--steps 2 --step-ms 0 --layers 1 --seconds 0 --keys 2 --epochs 1",
    "gather": "--cases 2*3,1x4 --scaling 3,1x4 --seconds 0",
    "gpu_losses": "--device cpu --cases 64x16,float32 --huge-case 128x16,float32 --seconds 0",
    "late_interaction": "--pairs 4 --corpus 20 --queries 4 --tokens 3x5 --width 8 --seconds 0",
    "maxsim_on_gpus": "--device cpu --cases 4,3x5,1",
    "metric_sync": "--rows 16 --updates 2 --images 4 --seconds 0",
    "other_losses": "--size 64x8 --seconds 0",
    "prediction_writer": "--mib 1 --steps 2 --batch-sizes 2",
    "recipes": "--size 64x8 --memory-size 64x8 --seconds 0",
    "retrieval": "--cases 20,100,8,3 20,100,8,3,collapsed --rounds 1",
    "retrieval_memory": "--documents 100 --queries 10 --width 8",
    "training_steps": "--steps 2 --step-ms 0",
}


@pytest.mark.parametrize("name", TINY)
def test_it_prints_a_table_of_figures(ranks, name):
    if name == "late_interaction":
        pytest.importorskip("sentence_transformers", "6")
    script = EXAMPLES / "benchmarks" / f"{name}.py"
    setting = {"world": 1, "world_backend": None} if "gpu" in name else {"world": 2}
    output, *_ = ranks.run(run_on_this_rank, script, *TINY[name].split(), **setting)
    assert re.search(r"^\| --- .*\n\| .* \| \d+\.?\d*[^|]* \|", output, re.MULTILINE), output


def test_the_chart_shows_the_readmes_table(ranks, tmp_path):
    script, drawn = EXAMPLES / "benchmarks" / "chart.py", tmp_path / "chart.svg"
    ranks.run(run_on_this_rank, script, "--output", drawn, world=1, world_backend=None)
    stored = EXAMPLES.parent / "docs" / "comparison.svg"
    shares, stored_shares = (re.findall(r">(\d+%)<", path.read_text()) for path in (drawn, stored))
    assert shares == stored_shares != []
