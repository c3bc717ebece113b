"""The code and the links of the README and the manual."""

import ast
import contextlib
import pathlib
import re

import pytest
import torch

from lightning_gather.testing._pool import ProcessPool

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs" / "recipes.md"  # test_recipes.py runs it, with models that it makes


def code_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return "\n".join(blocks)


def uncalled_functions(code, folder, scope=None):
    """Run ``code``, and name the functions that it defines and that no process calls."""
    tree = ast.parse(code)
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    marks = {node: folder / f"called{node.lineno}" for node in functions}
    for node, mark in marks.items():
        node.body.insert(0, ast.parse(f"_mark({str(mark)!r})").body[0])
    scope = {} if scope is None else scope
    scope["_mark"] = torch.compiler.assume_constant_result(lambda x: pathlib.Path(x).touch())
    exec(compile(ast.fix_missing_locations(tree), "page", "exec"), scope)
    return [node.name for node, mark in marks.items() if not mark.exists()]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if code_of(page) and page != RECIPES],
    ids=lambda page: page.name,
)
def test_the_code_runs_and_calls_what_it_defines(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # In a process of its own, since a page's Trainer may leave a process group behind.
    with contextlib.closing(ProcessPool(tmp_path)) as pool:
        assert pool.run([(uncalled_functions, (code_of(page), tmp_path), {})], timeout=120) == [[]]


def test_a_function_that_is_never_called_is_noticed(tmp_path):
    assert uncalled_functions("def f(): pass\ndef g(): pass\nf()", tmp_path) == ["g"]


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)
