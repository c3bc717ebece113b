"""The process of one rank, which runs the calls that its pool sends."""

import contextlib
import faulthandler
import importlib.util
import io
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
import types
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import torch

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
DUMP_STACK = getattr(signal, "SIGUSR2", signal.SIGTERM)  # on Windows the pool refuses to start


class Failure(NamedTuple):
    error: BaseException
    traceback: str
    time: float


def serve(
    pipe: Connection, stack_file: str, environment: dict[str, str], files: dict[str, str | None]
) -> None:
    """Answer each call with ``(result, None)`` or ``(None, failure)``, until the pipe closes."""
    os.environ.clear()  # the fork server's is that of the day it started
    os.environ.update(environment | LOOPBACK)
    sys.meta_path.append(_CallersModules(files))
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # DataLoader workers need no imports
    with open(stack_file, "w") as stacks, contextlib.suppress(EOFError):
        while True:
            faulthandler.unregister(DUMP_STACK)  # a Trainer's teardown has reset the handler
            faulthandler.register(DUMP_STACK, stacks)
            reply = _answer(pipe.recv_bytes())
            sys.stdout.flush()  # the pool kills its ranks
            sys.stderr.flush()
            pipe.send_bytes(reply)


def dump_call(call: object) -> bytes:
    """The call, and then the classes and functions of ``__main__`` that it uses."""
    file, used = io.BytesIO(), {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
                used[value.__qualname__] = value
            return super().reducer_override(value)

    pickler = Pickler(file)
    pickler.dump(call)
    pickler.dump(dict(used))
    return file.getvalue()


def _answer(message: bytes) -> bytes:
    # Not multiprocessing's pickler, which would pass tensors through shared memory.
    try:
        unpickler = pickle.Unpickler(io.BytesIO(message))
        function, args, kwargs = unpickler.load()
        # Plain pickle finds them by name. Lightning drops a hyperparameter that it cannot pickle.
        vars(sys.modules["__main__"]).update(unpickler.load())
        return cloudpickle.dumps((function(*args, **kwargs), None))
    except BaseException as error:
        failure = Failure(_portable(error), traceback.format_exc(), time.monotonic())
        return cloudpickle.dumps((None, failure))


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


class _CallersModules:
    """Finds modules that the caller loaded from outside ``sys.path``, as pytest may load tests."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self._files:
            return None
        if (file := self._files[name]) is None:
            return ModuleSpec(name, None, is_package=True)
        return importlib.util.spec_from_file_location(name, file)
