import re

from tests.examples.scripts import EXAMPLES, run_script


def test_the_loss_benchmark_runs(tmp_path):
    script = EXAMPLES / "benchmarks" / "clip_loss.py"
    output = run_script(script, "--sizes", "64x8", "--seconds", "0", folder=tmp_path)
    assert re.search(r"^\| 64 x 8 \| [\d.]+ \| [\d.]+ \| [\d.]+x \|", output, re.MULTILINE)
