import re
import runpy

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import assert_close
from tests.examples.scripts import EXAMPLES, run_on_this_rank, run_script
from tests.ranks import GROUP_TIMEOUT
from tests.trainers import make_trainer


def test_the_main_job(tmp_path):
    output = run_script(EXAMPLES / "clip_digits.py", folder=tmp_path)
    recalls = re.findall(r"^recall@(\d+): (\d\.\d{3})$", output, re.MULTILINE)
    assert [k for k, _ in recalls] == ["1", "5", "10"]
    assert float(recalls[-1][1]) >= 0.5
    assert "Starting with 2 processes" in output
    assert (tmp_path / "clip_digits.png").read_bytes().startswith(b"\x89PNG")


def train_the_main_jobs_module():
    """Each epoch's last batch has two samples, so a third rank takes a stand-in step."""
    example = runpy.run_path(str(EXAMPLES / "clip_digits.py"))
    images = torch.tensor(example["load_digits"]().images[:122] / 16)
    noisy = example["Noisy"](images)
    torch.manual_seed(0)
    model = example["HalvesCLIP"]().double()
    before = model.top[1].weight.detach().clone()
    torch.manual_seed(dist.get_rank())
    trainer = make_trainer(GatherDDPStrategy(timeout=GROUP_TIMEOUT), max_epochs=3)
    trainer.fit(model, DataLoader(noisy, 60 // dist.get_world_size(), shuffle=True))
    assert (model.top[1].weight - before).abs().max() > 0.01
    return model.state_dict()


def test_the_main_jobs_module_ends_with_the_same_weights_on_any_number_of_ranks(ranks):
    (expected,) = ranks.run(train_the_main_jobs_module, world=1)
    for world in 2, 3:
        for weights in ranks.run(train_the_main_jobs_module, world=world):
            assert_close(weights, expected)


@pytest.mark.parametrize("flags", [[], ["--supervised"]], ids=["SimCLR", "SupCon"])
def test_contrastive_features_improve(ranks, flags):
    script = EXAMPLES / "simclr_digits.py"
    output, _ = ranks.run(run_on_this_rank, script, "--epochs", 8, *flags, world=2)
    before, after = map(float, re.findall(r"accuracy (?:before|after): (\S+)", output))
    assert after > before + 0.05


def test_only_our_strategy_evaluates_as_one_device_does(ranks):
    script = EXAMPLES / "exact_evaluation.py"
    example = runpy.run_path(str(script))
    fitted, samples = example["load"](100)
    # Here, since a metric on the live ranks would sync even in a Trainer of one device.
    one = example["evaluate"](example["Classifier"](fitted), samples, 1, "auto").strip()
    output, *_ = ranks.run(run_on_this_rank, script)
    stock, ours = re.findall(r"^3 ranks, \S+(?: DDP)? +(.*)$", output, re.MULTILINE)
    assert ours == one
    assert (one.split()[0], stock.split()[0]) == ("100", "102")
