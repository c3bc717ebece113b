"""A release of Lightning that renames a private name gets an error, not inexact results."""

import ast
import pathlib
import pickle
import types

import pytest
from lightning.pytorch.overrides import distributed

from lightning_gather import _lightning
from lightning_gather._lightning import _names, check_names, overridden
from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import error_of, the_same_error
from tests.strategies.models import Scripted, numbers
from tests.trainers import make_trainer

TESTED = "It is tested with Lightning 2.4 to"


def remove(patch, owner, name):
    for place in owner, *type(owner).__mro__:
        if name in vars(place):
            patch.delattr(place, name)


def test_each_declared_name_is_there_and_would_be_missed():
    trainer = make_trainer()
    check_names(trainer)
    for path in _names._paths:
        *parents, name = path.split(".")
        owner = trainer
        for parent in parents:
            owner = getattr(owner, parent)
        with pytest.MonkeyPatch.context() as patch:
            remove(patch, owner, name)
            with pytest.raises(RuntimeError, match=f"needs .*{name}.*{TESTED}"):
                check_names(trainer)


def run_without(name):
    model, trainer = Scripted(), make_trainer(GatherDDPStrategy())
    owner = trainer.test_loop if name == "_evaluation_step" else distributed
    with pytest.MonkeyPatch.context() as patch:
        remove(patch, owner, name)
        error = error_of(trainer.test, model, numbers(7, 2))
    assert not hasattr(model, "batch_idx")  # no step has run
    return error


@pytest.mark.parametrize("name", ["_evaluation_step", "_IndexBatchSamplerWrapper"])
def test_a_run_stops_before_its_first_step(ranks, name):
    message = the_same_error(ranks.run(run_without, name), RuntimeError)
    assert name in message
    assert TESTED in message


def test_each_private_name_in_use_is_checked():
    used, checked = set(), {x for path in _names._paths for x in path.split(".")}
    for file in pathlib.Path(_lightning.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used.add(node.attr)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("require", "overridden"):
                checked.update(arg.value for arg in node.args if isinstance(arg, ast.Constant))
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    assert "_prepare_dataloader" in private
    assert private - checked <= {"_asdict", "_draws"}  # a named tuple's, and our sampler's


def test_a_patch_needs_its_name_and_leaves_no_trace():
    owner = types.SimpleNamespace(name=1)
    before = pickle.dumps(owner)
    with overridden(owner, "name", 2), overridden(owner, "__repr__", None):
        assert owner.name == 2
    assert pickle.dumps(owner) == before
    with pytest.raises(RuntimeError, match=TESTED), overridden(owner, "renamed", 2):
        pass
