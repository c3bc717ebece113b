"""Runs the examples: as a user would, or more cheaply on the pool's live ranks."""

import contextlib
import io
import os
import pathlib
import runpy
import signal
import subprocess
import sys
from unittest import mock

from lightning_gather.compat import get_rank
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
    assert "lightning_gather/" not in output  # no warning of ours
    return output


@contextlib.contextmanager
def as_launched(script):
    """On a live rank, what a script finds when a launcher has started it on the CPU."""
    with (
        mock.patch.dict(os.environ, LOCAL_RANK=str(get_rank())),
        mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
        mock.patch("torch.cuda.is_available", return_value=False),
    ):
        yield


def run_on_this_rank(script, *arguments):
    """What the script prints."""
    with (
        as_launched(script),
        mock.patch.object(sys, "argv", [str(script), *map(str, arguments)]),
        mock.patch("torch.multiprocessing.spawn", _join_benchmark),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(script), run_name="__main__")
    return output.getvalue()


def _join_benchmark(function, arguments, ranks):
    *_, main, main_arguments = arguments
    main(*main_arguments)
