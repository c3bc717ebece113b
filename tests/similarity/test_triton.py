"""The Triton kernels without a GPU: interpreted for their values, and compiled for real cards."""

import importlib.util
import os
import pathlib
import re
import subprocess
import sys

import pytest
import torch

from lightning_gather._similarity import _choice
from lightning_gather._similarity._samples import TileKind
from lightning_gather.losses import clip_loss
from tests.checks import assert_same
from tests.losses.cases import Case, WideProducts, arguments_for, in_one_process
from tests.ranks import LOOPBACK
from tests.similarity.kinds import HAS_HALF_PRODUCTS, KINDS

triton = pytest.importorskip("triton")
needs_the_compiler = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="Triton's interpreter is on"
)
TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int64: "i64"}
TYPES[torch.int16] = "i16"


def test_the_interpreted_kernels_agree_with_torch(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tests.similarity.interpreted", f"file://{tmp_path}/store"],
        cwd=pathlib.Path(__file__).parents[2],
        env=os.environ | LOOPBACK | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"checked \d\d cases", result.stdout)) == 2
    assert "the guard passes" in result.stdout


def compile_for(capability, program, arguments):
    """As a launch with these arguments would, which marks what is a multiple of 16."""
    pytest.importorskip("triton", "3.3", "an older one takes the arguments in another form")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature, constants, attributes = {}, {}, {}
    for parameter in program.params:
        name, value = parameter.name, arguments[parameter.name]
        if value is None or parameter.is_constexpr:
            signature[name], constants[name] = "constexpr", value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[name] = f"*{TYPES[value.dtype]}" if is_tensor else "i32"
        if not parameter.do_not_specialize and (value.data_ptr() if is_tensor else value) % 16 == 0:
            attributes[parameter.num,] = [["tt.divisibility", 16]]
    source = ASTSource(program, signature, constants, attributes)
    return triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8}).asm


@needs_the_compiler
@pytest.mark.skipif(not HAS_HALF_PRODUCTS, reason="mm has no out_dtype")
@pytest.mark.parametrize(("capability", "kinds"), [(80, KINDS[:2]), (90, KINDS[2:])])
def test_the_kernels_compile(capability, kinds, monkeypatch, tmp_path):
    """The samples have 150 columns, and yet their tiles are read in whole vectors."""
    from lightning_gather._similarity import _triton_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = []

    def launch(program, grid, **arguments):
        assembly = compile_for(capability, program, arguments)
        assert assembly["cubin"]
        assert f".target sm_{capability}" in assembly["ptx"]
        assert "ld.global.v4" in assembly["ptx"] or program.__name__ != "visit"
        compiled.append(program.__name__)

    monkeypatch.setattr(_triton_kernels, "launch", launch)
    for kind in kinds:
        is_tile = isinstance(kind, TileKind)
        kernels = _triton_kernels.TritonKernels if is_tile else _triton_kernels.TritonVectors()
        with WideProducts():
            kind.run(kernels, torch.device("cpu"))
    assert {"visit", "merge_sums"} <= set(compiled)


@needs_the_compiler
@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.bfloat16), (90, torch.float16)])
def test_the_maxsim_kernel_compiles_for_tensor_cores(capability, dtype, monkeypatch, tmp_path):
    from lightning_gather._similarity import _triton_kernels, _triton_maxsim

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    found = []

    def launch(program, grid, **arguments):
        found.append(compile_for(capability, program, arguments)["ptx"])

    monkeypatch.setattr(_triton_kernels, "launch", launch)
    tokens = torch.ones(2, 3, 128, dtype=dtype)
    _triton_maxsim.best_tokens(tokens[0], tokens, torch.tensor([3, 1]))
    assert "mma" in found[0]


def fail_to_compile(program, grid, **arguments):
    raise RuntimeError("no C compiler")


def write_nonsense(program, grid, **arguments):
    for name in arguments.keys() & {"values", "out", "weights"}:
        if arguments[name] is not None:
            arguments[name].fill_(1)


@pytest.mark.parametrize(
    ("launch", "cause"), [(fail_to_compile, "no C compiler"), (write_nonsense, "results differ")]
)
@pytest.mark.parametrize("widest_row", [0, 64], ids=["tiles", "vectors"])
def test_auto_falls_back_with_one_warning(launch, cause, widest_row, monkeypatch):
    from lightning_gather._similarity import _triton_kernels

    monkeypatch.setattr(_triton_kernels, "launch", launch)
    monkeypatch.setattr(_choice, "has_triton", lambda device: True)
    monkeypatch.setattr(_choice, "_WIDEST_ROW", widest_row)
    monkeypatch.setattr(_choice, "_failed", set())
    cases = [Case(x, arguments_for(x, 5)).to(torch.float32) for x in ("clip_loss", "siglip_loss")]
    random_state = torch.get_rng_state()
    with pytest.warns(UserWarning, match=f"failed their check.*{cause}") as caught:
        results = [in_one_process(case) for case in cases]
    assert len(caught) == 1
    assert_same(results, [in_one_process(case, impl="torch") for case in cases])
    assert_same(torch.get_rng_state(), random_state)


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
