"""A release of Lightning that renames a private name gets an error, not inexact results."""

import ast
import pathlib
import pickle
import types

import pytest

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
    features = set().union(*_names._paths.values())
    for path, needing in _names._paths.items():
        *parents, name = path.split(".")
        owner = trainer
        for parent in parents:
            owner = getattr(owner, parent)
        with pytest.MonkeyPatch.context() as patch:
            remove(patch, owner, name)
            for feature in needing:
                with pytest.raises(RuntimeError, match=f"needs .*{name} for {feature}.*{TESTED}"):
                    check_names(trainer, feature)
    for feature in features:
        check_names(trainer, feature)


def run_without_a_name():
    model, trainer = Scripted(), make_trainer(GatherDDPStrategy())
    with pytest.MonkeyPatch.context() as patch:
        remove(patch, trainer.test_loop, "_evaluation_step")
        error = error_of(trainer.test, model, numbers(7, 2))
        assert not hasattr(model, "batch_idx")  # no step has run
        make_trainer(GatherDDPStrategy(exact_eval=False)).fit(model, numbers(7, 2))
    return error


def test_it_stops_only_the_feature_that_needs_it_and_before_the_first_step(ranks):
    message = the_same_error(ranks.run(run_without_a_name), RuntimeError)
    assert "_evaluation_step for exact_eval" in message
    assert TESTED in message


def test_each_private_name_in_use_is_checked():
    used, checked = set(), {x for path in _names._paths for x in path.split(".")}
    for file in pathlib.Path(_lightning.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used.add(node.attr)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in (
                "require",
                "overridden",
                "wrapped",
            ):
                checked.update(arg.value for arg in node.args if isinstance(arg, ast.Constant))
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    assert "_data_fetcher" in private
    assert private - checked <= {"_asdict"}  # a named tuple's


def test_a_patch_needs_its_name_and_leaves_no_trace():
    owner = types.SimpleNamespace(name=1)
    before = pickle.dumps(owner)
    with overridden(owner, "name", 2), overridden(owner, "__repr__", None):
        assert owner.name == 2
    assert pickle.dumps(owner) == before
    with pytest.raises(RuntimeError, match=TESTED), overridden(owner, "renamed", 2):
        pass
