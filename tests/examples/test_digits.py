import re

import pytest

from tests.examples.scripts import EXAMPLES, run_on_this_rank, run_script


def test_the_main_job(tmp_path):
    output = run_script(EXAMPLES / "clip_digits.py", folder=tmp_path)
    recalls = re.findall(r"^recall@(\d+): (\d\.\d{3})$", output, re.MULTILINE)
    assert [k for k, _ in recalls] == ["1", "5", "10"]
    assert float(recalls[-1][1]) >= 0.5
    assert "Starting with 2 processes" in output
    assert (tmp_path / "clip_digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("flags", [[], ["--supervised"]], ids=["SimCLR", "SupCon"])
def test_contrastive_features_improve(ranks, flags):
    script = EXAMPLES / "simclr_digits.py"
    output, _ = ranks.run(run_on_this_rank, script, "--epochs", 8, *flags, world=2)
    before, after = map(float, re.findall(r"accuracy (?:before|after): (\S+)", output))
    assert after > before + 0.05


def test_only_our_strategy_evaluates_as_one_device_does(tmp_path):
    output = run_script(EXAMPLES / "exact_evaluation.py", folder=tmp_path)
    one, stock, ours = re.findall(
        r"^(?:1 device|3 ranks, \S+(?: DDP)?) +(.*)$", output, re.MULTILINE
    )
    assert ours == one
    assert (one.split()[0], stock.split()[0]) == ("100", "102")
