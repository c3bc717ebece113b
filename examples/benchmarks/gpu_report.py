"""Run all GPU tests and benchmarks within 8 minutes, and write what they found to a file.

python examples/benchmarks/gpu_report.py [--output gpu_report.md]

It runs from a checkout with nothing installed but the package's dependencies and pytest, and needs
no network. `--rehearse` needs no GPU: the tests take the simulator, and all else the CPU.
"""

import argparse
import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = pathlib.Path(__file__).resolve().parents[2]
GRACE = 5  # seconds in which an interrupted step may print its summary


class Step(NamedTuple):
    title: str
    arguments: list  # for Python
    share: float  # of the whole time, at most
    junit: pathlib.Path | None = None  # where pytest leaves its results


def make_steps(rehearse, folder):
    """The most valuable come first. The tests take whatever time the steps before them leave."""
    losses = [ROOT / "examples/benchmarks/gpu_losses.py"]
    maxsim = [ROOT / "examples/benchmarks/maxsim_on_gpus.py"]
    job = [ROOT / "examples/clip_digits.py", "--picture", folder / "matches.png"]
    tests = ["-m", "pytest", "-v", "-rfExs", "--tb=short", "--disable-warnings", "--durations=5"]
    tests += ["-p", "no:cacheprovider", "tests/accelerator", "-m", "not gpu" if rehearse else "gpu"]
    compiled, junit = ["--only", "ours", "dense-compiled", "--huge-case="], folder / "tests.xml"
    if rehearse:
        losses += ["--device=cpu", "--seconds=0", "--huge-case=256x16,bfloat16"]
        losses += ["--cases", "64x16,bfloat16", "64x16,float32", "67x16,float16"]
        maxsim += ["--device=cpu", "--cases", "8,4x6,1"]
    else:
        compiled += ["--cases", "65536x768,bfloat16", "1024x512,bfloat16"]
    return [
        Step("Losses", losses, 0.25),
        Step("Late interaction", maxsim, 0.1),
        Step("The main job", job, 0.125),
        Step("Tests", [*tests, "--junitxml", junit, "-o", "junit_family=xunit1"], 1, junit),
        Step("Beside a compiled dense loss, if time is left", losses + compiled, 1),
    ]


def run_step(arguments, seconds):
    """The verdict and the output. The step's ranks end with it."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    loopback = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *map(str, arguments)],
            cwd=ROOT,
            env=loopback | dict(os.environ) | {"PYTHONPATH": paths},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(max(0, seconds - GRACE)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return verdict, without_progress_bars(log.read())


def without_progress_bars(output):
    return "\n".join(line for line in output.splitlines() if line.strip() and "it/s" not in line)


def describe_tests(junit):
    suite = ElementTree.parse(junit).find("testsuite")
    counts = ", ".join(
        f"{suite.get(key)} {key}" for key in ("tests", "failures", "errors", "skipped")
    )
    fall_back = suite.find(".//property[@name='fall_back']")
    return f"; {counts}; " + ("on two ranks" if fall_back is None else fall_back.get("value"))


def write_report(steps, seconds, heading, path):
    """The file is whole after each step. Returns whether all steps but the optional last passed."""
    deadline, verdicts, lines, sections = time.monotonic() + seconds, [], [], []
    for step in steps:
        began = time.monotonic()
        verdict, output = run_step(step.arguments, min(step.share * seconds, deadline - began))
        verdicts.append(verdict)
        lines.append(f"- {step.title}: {verdict}, in {time.monotonic() - began:.0f} s")
        if step.junit and step.junit.exists():
            lines[-1] += describe_tests(step.junit)
        print(lines[-1], flush=True)
        sections.append(f"## {step.title}\n\n```text\n{output}\n```")
        path.write_text("\n\n".join([f"# {heading}", "\n".join(lines), *sections]) + "\n")
    return all(verdict == "passed" for verdict in verdicts[:-1])


def describe_machine(rehearse):
    import torch

    if rehearse:
        return f"A rehearsal with no GPU, on torch {torch.__version__}"
    if not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device. To try the command, pass --rehearse.")
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{gpus}, on torch {torch.__version__} with CUDA {torch.version.cuda}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=pathlib.Path, default="gpu_report.md")
    parser.add_argument("--seconds", type=float, default=460, help="for all steps together")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    heading = describe_machine(args.rehearse)
    with tempfile.TemporaryDirectory() as folder:
        steps = make_steps(args.rehearse, pathlib.Path(folder))
        has_passed = write_report(steps, args.seconds, heading, args.output)
    print(f"Wrote {args.output}")
    sys.exit(not has_passed)
