"""The Triton kernels without a GPU: interpreted for their values, and compiled for real cards."""

import importlib.util
import os
import pathlib
import re
import subprocess
import sys

import pytest
import torch

from lightning_gather.losses import clip_loss
from lightning_gather.losses._tiles._interface import Logits, Pairs, Side, Tile
from tests.ranks import LOOPBACK

triton = pytest.importorskip("triton")
needs_the_compiler = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="Triton's interpreter is on"
)
TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "i32"}


def test_the_interpreted_kernels_agree_with_torch(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tests.losses.interpreted", f"file://{tmp_path}/store"],
        cwd=pathlib.Path(__file__).parents[2],
        env=os.environ | LOOPBACK | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"checked \d\d cases", result.stdout)) == 2


class Compiler:
    """Stands where a launch would be, and compiles the program for the launch's arguments."""

    def __init__(self, program, capability, assembly):
        self._program, self._capability, self._assembly = program, capability, assembly

    def __getitem__(self, grid):
        return self._compile

    def _compile(self, num_warps, **arguments):
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        constants = {k: v for k, v in arguments.items() if v is None or isinstance(v, bool)}
        signature = {
            name: "constexpr" if name in constants else self._type_of(arguments[name])
            for name in self._program.arg_names
        }
        source = ASTSource(self._program, signature, constants)
        target = GPUTarget("cuda", self._capability, 32)
        self._assembly.append(triton.compile(source, target, {"num_warps": num_warps}).asm)

    @staticmethod
    def _type_of(value):
        if isinstance(value, torch.Tensor):
            return f"*{TYPES[value.dtype]}"
        return "fp32" if isinstance(value, float) else "i32"


KEYS, ONES = torch.arange(2), torch.ones(2)


@needs_the_compiler
@pytest.mark.parametrize(
    ("capability", "dtype", "pairs"),
    [
        (80, torch.float32, Pairs(0)),
        (80, torch.float16, Pairs(0, KEYS, targets=ONES)),
        (90, torch.bfloat16, Pairs(0, KEYS, keys_are_labels=True, targets=ONES, both_ways=True)),
    ],
    ids=["sm_80-float32", "sm_80-float16", "sm_90-bfloat16"],
)
def test_the_kernels_compile(capability, dtype, pairs, monkeypatch, tmp_path):
    from lightning_gather.losses._tiles import _triton_kernels, _triton_programs

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assembly = []
    for name in ("softmax_sums", "softmax_weights", "sigmoid"):
        compiler = Compiler(getattr(_triton_programs, name), capability, assembly)
        monkeypatch.setattr(_triton_programs, name, compiler)
    side = Side(torch.ones(2, 3, dtype=dtype), None if dtype == torch.float32 else ONES)
    kernels = _triton_kernels.TritonKernels(Logits(side, side, 1.0, 0.0, 1.0, -1.0), pairs)
    tile = Tile(slice(0, 2), slice(0, 2), torch.ones(2, 2))
    kernels.softmax_sums(tile)
    kernels.softmax_weights(tile, ONES, ONES if pairs.both_ways else None)
    kernels.sigmoid(tile)
    assert len(assembly) == 3
    assert all(each["cubin"] and f".target sm_{capability}" in each["ptx"] for each in assembly)


@needs_the_compiler
def test_refusals(monkeypatch):
    eye = torch.eye(2)
    with pytest.raises(ValueError, match=r"needs CUDA tensors.*TRITON_INTERPRET=1"):
        clip_loss(eye, eye, 1.0, impl="triton")
    with pytest.raises(TypeError, match="but got float64"):
        clip_loss(eye.double(), eye.double(), 1.0, impl="triton")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match="needs the triton package"):
        clip_loss(eye, eye, 1.0, impl="triton")
