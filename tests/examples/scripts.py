import os
import pathlib
import signal
import subprocess
import sys

from tests.ranks import LOOPBACK

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def run_script(script, *arguments, folder):
    """The script's output. It runs on the CPU, and its ranks end with it."""
    with subprocess.Popen(
        [sys.executable, script, *arguments],
        cwd=folder,
        env=os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=240)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, output
    return output
