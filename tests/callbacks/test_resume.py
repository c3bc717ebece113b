"""A prediction that is cut short, and then run again."""

import contextlib
import os
import pickle
import signal
from collections import UserList
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter, Callback
from torch.utils.data import DataLoader

from lightning_gather import all_gather
from lightning_gather.callbacks import GatherOutputs, GatherPredictionWriter
from lightning_gather.callbacks._files import _atomic, _final_write, append_record
from lightning_gather.callbacks._resuming import _journal
from lightning_gather.samplers import GlobalBatchSampler
from tests.callbacks.models import Dropping, Reporter, Stream, read
from tests.checks import error_of, the_same_error
from tests.trainers import make_trainer


class Counted:
    """Numbers, and a record of those that were loaded."""

    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class Embedder(Reporter):
    def predict_step(self, ids, batch_idx, dataloader_idx=0):
        ids = torch.as_tensor(ids).reshape(-1)
        return self.report(ids) | {"step": batch_idx, "weight": self.weight}


def embed(ids):
    return {
        "id": ids * 7 % 31,
        "embedding": ids[:, None] * torch.arange(3.0),
        "tags": [[f"t{i}"] * (i % 3) for i in ids.tolist()],
    }


def predict(path, report=embed, sizes=(30,), weight=1, batching=None, others=(), **options):
    """The samples that were loaded, by loader."""
    datasets, model = [Counted(size) for size in sizes], Embedder(report)
    loaders = [DataLoader(dataset, **batching or {"batch_size": 2}) for dataset in datasets]
    model.weight.data.fill_(weight)
    writer = GatherPredictionWriter(path, **{"resume": True} | options)
    trainer = make_trainer(callbacks=[writer, *others], default_root_dir=options.get("scratch_dir"))
    trainer.predict(model, loaders, return_predictions=False)
    assert "reset" not in vars(trainer.predict_loop)
    pickle.dumps(writer)
    return [dataset.loaded for dataset in datasets]


def failing_at(sample, report=embed, error=ZeroDivisionError):
    def fail(ids):
        if sample in ids:
            raise error
        return report(ids)

    return fail


def interrupt(path, sample=11, **options):
    with pytest.raises(ZeroDivisionError):
        predict(path, failing_at(sample), **options)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "options", "missing"),
    [
        ("a.parquet", {}, [range(10, 30)]),
        ("a.npy", {"keys": "embedding", "id_key": "id"}, [range(10, 30)]),
        ("a.parquet", {"sizes": (4, 30, 3)}, [[], range(10, 30), range(3)]),
        (f"{'long' * 15}.parquet", {"sizes": (4, 30)}, [[], range(10, 30)]),
        ("a.parquet", {"batching": {"batch_size": None}}, [range(11, 30)]),
        (
            "a.parquet",
            {"sizes": (13,), "batching": {"batch_sampler": UserList([[3, 0], [11], [5]])}},
            [[11, 5]],
        ),
    ],
)
def test_an_exception_loses_no_finished_step(tmp_path, name, options, missing):
    predict(tmp_path / "whole" / name, **options, resume=False)
    interrupt(tmp_path / "cut" / name, **options)
    assert os.listdir(tmp_path / "cut") == [f"{name}.resume"]
    assert predict(tmp_path / "cut" / name, **options) == list(map(list, missing))
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


def test_ctrl_c_twice_and_a_loader_that_shuffles_with_no_seed(tmp_path):
    options = {"batching": {"batch_size": 1, "shuffle": True}}
    (order,) = predict(tmp_path / "whole" / "a.parquet", **options)
    handler = signal.getsignal(signal.SIGINT)
    for step in 4, 20:
        report = failing_at(order[step], error=KeyboardInterrupt)
        with contextlib.suppress(SystemExit):
            predict(tmp_path / "cut" / "a.parquet", report, **options)
        signal.signal(signal.SIGINT, handler)
    assert predict(tmp_path / "cut" / "a.parquet", **options) == [order[20:]]
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


class NotedOnDisk(Counted):
    def __getitem__(self, index):
        (self.folder / str(index)).touch()
        return index


def predict_with_a_worker(folder):
    interrupt(folder / "a.parquet")
    dataset = NotedOnDisk(30)
    dataset.folder = folder
    trainer = make_trainer(callbacks=[GatherPredictionWriter(folder / "a.parquet", resume=True)])
    with pytest.warns(UserWarning, match="only the batches that were missing"):
        return len(trainer.predict(Embedder(embed), DataLoader(dataset, 2, num_workers=1)))


def test_workers_do_not_read_ahead_into_finished_samples(ranks, tmp_path):
    assert ranks.run(predict_with_a_worker, tmp_path, world=1, world_backend=None) == [10]
    assert set(os.listdir(tmp_path)) == {"a.parquet", *map(str, range(10, 30))}


@pytest.mark.parametrize("tear", [lambda kept: kept[:-9], lambda kept: kept[:-9] + bytes(99)])
def test_a_torn_last_record_is_dropped(tmp_path, tear):
    interrupt(tmp_path / "a.parquet")
    (journal,) = (tmp_path / "a.parquet.resume").iterdir()
    journal.write_bytes(tear(journal.read_bytes()))
    interrupt(tmp_path / "a.parquet", 20)
    assert predict(tmp_path / "a.parquet") == [list(range(20, 30))]
    assert read(tmp_path / "a.parquet")["id"] == embed(torch.arange(30))["id"].tolist()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"weight": 2}, "a run with other weights"),
        ({"sizes": (31,)}, "another dataset length"),
        ({"sizes": (30, 30)}, "another number of loaders"),
        ({"keys": "id"}, "a run with other keys"),
        ({"id_key": "id"}, "another id_key"),
        ({"batching": {"batch_size": 2, "shuffle": True}}, "other batches"),
        ({"report": lambda ids: {"id": ids}}, "the step now returns ['id', 'step', 'weight']"),
    ],
)
def test_kept_rows_are_never_mixed_with_another_runs(tmp_path, change, words):
    interrupt(tmp_path / "a.parquet")
    kept = contents(tmp_path / "a.parquet.resume")
    message = str(error_of(predict, tmp_path / "a.parquet", **change))
    assert words in message
    assert f"delete the folder {tmp_path / 'a.parquet.resume'}" in message
    assert contents(tmp_path / "a.parquet.resume") == kept


def test_a_step_that_the_file_refuses_is_not_kept(tmp_path):
    def with_text(ids):
        return embed(ids) | ({"id": ["a", "b"]} if 20 in ids else {})

    assert "must keep its type" in str(error_of(predict, tmp_path / "a.parquet", with_text))
    assert predict(tmp_path / "a.parquet") == [list(range(20, 30))]


def test_a_journal_cannot_name_code(tmp_path):
    interrupt(tmp_path / "a.parquet")
    with next((tmp_path / "a.parquet.resume").iterdir()).open("ab") as file:
        append_record(file, len)
    assert "builtins.len, which is no plain value" in str(error_of(predict, tmp_path / "a.parquet"))


def test_a_url_keeps_its_rows_on_a_disk(tmp_path):
    url = f"memory://{tmp_path.name}/a.parquet"
    interrupt(url, scratch_dir=tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] == [".resume"]
    assert predict(url, scratch_dir=tmp_path) == [list(range(10, 30))]
    assert (fsspec.filesystem("memory").exists(url), os.listdir(tmp_path)) == (True, [])


class Indices(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, outputs, batch_indices, batch, *args):
        assert batch_indices == batch.tolist()


def test_a_second_writer_gets_what_it_lacks(tmp_path):
    interrupt(tmp_path / "a.parquet", 20)
    second = GatherPredictionWriter(tmp_path / "b.npy", keys="id", resume=True)
    interrupt(tmp_path / "a.parquet", 10, others=[second])
    loaded = predict(tmp_path / "a.parquet", others=[second, Indices()])
    ids = embed(torch.arange(30))["id"].tolist()
    assert (loaded, sorted(os.listdir(tmp_path))) == ([list(range(10, 30))], ["a.parquet", "b.npy"])
    assert read(tmp_path / "a.parquet")["id"] == read(tmp_path / "b.npy").tolist() == ids


def refuse(path, strategy, loader, *others):
    trainer = make_trainer(strategy, callbacks=[GatherPredictionWriter(path, resume=True), *others])
    return error_of(trainer.predict, Embedder(lambda ids: 1 / 0), loader)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("stock", DataLoader(range(9))), "the Trainer runs DDPStrategy on 3 ranks"),
        (("ours", DataLoader(Stream())), "map-style dataset"),
        (("ours", range(9)), "map-style dataset"),
        (("ours", Dropping(range(9))), "has its own __iter__"),
        (("ours", DataLoader(range(9)), GatherOutputs()), "GatherOutputs would then lack"),
    ],
)
def test_anything_else_is_refused_before_the_first_batch(ranks, tmp_path, arguments, words):
    errors = ranks.run(refuse, tmp_path / "a.npy", *arguments)
    assert words in the_same_error(errors, ValueError)
    assert os.listdir(tmp_path) == []


def hold_or_predict(path):
    journal = _journal.Journal(path.parent / "a.parquet.resume" / "rank0-loader0.steps", {})
    if dist.get_rank() == 0:
        list(journal.read())
    dist.barrier()
    error = error_of(list, journal.read()) if dist.get_rank() == 1 else None
    dist.barrier()
    journal.close(remove=False)
    return str(error)


def test_two_processes_cannot_share_a_journal(ranks, tmp_path):
    assert "Another process still writes" in ranks.run(hold_or_predict, tmp_path / "a.parquet")[1]


def gathering(ids):
    return embed(ids) | {"sum": all_gather(ids).sum()}


class GatheringInAHook(Callback):
    def on_predict_batch_start(self, trainer, module, batch, *args):
        assert all_gather(batch).max() - batch.min() < 6  # the ranks are at the same step


def fill_the_disk(path, report, **options):
    """Rank 1's disk is full after two steps. The ranks next meet after the fourth."""
    records = []

    def append(file, value):
        records.append(value)
        if dist.get_rank() == 1 and len(records) > 3:
            file.write(b"torn")
            raise OSError(28, "No space left on device")
        append_record(file, value)

    with mock.patch.object(_journal, "append_record", append):
        return error_of(predict, path, report, **options)


GLOBAL_BATCHES = [
    range(0, 6),
    range(6, 7),
    range(7, 14),
    range(14, 20),
    range(20, 22),
    range(22, 30),
]


@pytest.mark.parametrize(
    ("report", "options", "first_missing"),
    [
        (embed, {}, [24, 14, 28]),
        (gathering, {}, [12, 14, 16]),  # steps that communicate are taken by all ranks or none
        (embed, {"others": [GatheringInAHook()]}, [12, 14, 16]),
        (gathering, {"sizes": (16,), "batching": {"batch_size": 1}}, [6, 7, 8]),
        (gathering, {"batching": {"batch_sampler": GlobalBatchSampler(GLOBAL_BATCHES)}}, None),
    ],
)
def test_a_full_disk_on_one_rank(ranks, tmp_path, report, options, first_missing):
    ranks.run(predict, tmp_path / "whole" / "a.parquet", report, **options)
    errors = ranks.run(fill_the_disk, tmp_path / "cut" / "a.parquet", report, **options)
    assert "No space left" in the_same_error(errors, OSError)
    loaded = ranks.run(predict, tmp_path / "cut" / "a.parquet", report, **options)
    assert first_missing in (None, [own[0] for (own,) in loaded])
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


def without_steps(path):
    return {name: column for name, column in read(path).items() if name != "step"}


def test_it_resumes_on_any_number_of_ranks(ranks, tmp_path):
    predict(whole := tmp_path / "whole" / "a.parquet", sizes=(47,))
    path, options = tmp_path / "cut" / "a.parquet", {"sizes": (47,)}
    interrupt(path, 5, **options)
    for world, sample in (3, 24), (2, 36):
        ranks.run(error_of, predict, path, failing_from(sample), world=world, **options)
    assert predict(path, batching={"batch_size": 5}, **options) == [list(range(34, 47))]
    assert (without_steps(path), os.listdir(path.parent)) == (without_steps(whole), ["a.parquet"])


def failing_from(sample):
    def fail(ids):
        if all_gather(ids).max() >= sample:
            raise ZeroDivisionError
        return embed(ids)

    return fail


def kill_self(*args):
    os.kill(os.getpid(), signal.SIGKILL)


def die(path, rank, moment):
    """The error that a surviving rank gets."""
    calls = []

    def dying_in(call, function, before_death=lambda *args: None):
        def count(*args, **options):
            calls.append(args)
            if len(calls) == call and dist.get_rank() == rank:
                before_death(*args)
                kill_self()
            return function(*args, **options)

        return count

    def write_half(file, value):
        os.write(file.fileno(), (200).to_bytes(8, "little") + bytes(100))

    owner, name, *how = {
        "a step": (Embedder, "predict_step", 4),
        "a record": (_journal, "append_record", 3, write_half),
        "the final write": (_final_write, "least", 3),
        "the rename": (_atomic.AtomicFile, "commit", 1),
        "the removal": (_journal.Journal, "close", 1),
    }[moment]
    original = getattr(owner, name)
    dying = dying_in(how[0], original, *how[1:])
    with (
        mock.patch.object(owner, name, mock.create_autospec(original, side_effect=dying)),
        mock.patch.object(_final_write, "_ROUND_BYTES", 600),
        contextlib.suppress(RuntimeError),  # the survivor's, as its peer is gone
    ):
        predict(path)


def test_a_killed_rank_loses_two_steps_at_most(ranks, tmp_path):
    ranks.run(predict, tmp_path / "whole" / "a.parquet", world=2)
    for rank, moment, missing in [
        (1, "a step", [x for x in range(14, 30) if x % 4 > 1]),
        (0, "a record", [x for x in range(4, 30) if x % 4 < 2]),
        (0, "the final write", []),
        (1, "the final write", []),
        (0, "the rename", []),
        (1, "the removal", []),
    ]:
        path = tmp_path / f"{moment} on {rank}" / "a.parquet"
        ranks.run(die, path, rank, moment, world=2, dying=rank)
        (loaded,) = ranks.run(predict, path, world=2)[rank]
        # A step's record is written while the next step runs.
        unwritten = [10, 11] if moment == "a step" and 10 in loaded else []
        # The last two rows go to rank 0, and rank 1 loads them in case it must stand in.
        stand_in = [28, 29] if moment == "a step" else []
        assert loaded == [*unwritten, *missing, *stand_in] or (rank and loaded == [28, 29]), moment
        assert contents(path.parent) == contents(tmp_path / "whole"), moment
