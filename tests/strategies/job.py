"""A LightningCLI program that fits and tests, and leaves each rank's results in its folder."""

import json
import pathlib

import torch.distributed as dist
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

from tests.strategies.models import Judge


class Reporting(Judge):
    def train_dataloader(self):
        return DataLoader(range(4), 2)

    def val_dataloader(self):
        return DataLoader(range(1), 2)

    def test_dataloader(self):
        return DataLoader(range(7), 1)

    def on_test_end(self):
        report = {name: value.item() for name, value in self.trainer.callback_metrics.items()}
        report |= {"groups": len(dist.distributed_c10d._world.pg_map)}
        path = pathlib.Path(self.trainer.default_root_dir, f"rank{self.global_rank}.json")
        path.write_text(json.dumps(report))


def make_cli(args=None):
    return LightningCLI(Reporting, args=args, run=False, save_config_callback=None)


if __name__ == "__main__":
    cli = make_cli()
    cli.trainer.fit(cli.model)
    cli.trainer.test(cli.model)
    dist.destroy_process_group()
