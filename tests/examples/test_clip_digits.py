import re

from tests.examples.scripts import EXAMPLES, run_script


def test_the_main_job(tmp_path):
    output = run_script(EXAMPLES / "clip_digits.py", folder=tmp_path)
    recalls = re.findall(r"^recall@(\d+): (\d\.\d{3})$", output, re.MULTILINE)
    assert [k for k, _ in recalls] == ["1", "5", "10"]
    assert float(recalls[-1][1]) >= 0.5
    assert "Starting with 2 processes" in output
    assert "lightning_gather/" not in output  # no warning of ours
    assert (tmp_path / "clip_digits.png").read_bytes().startswith(b"\x89PNG")
