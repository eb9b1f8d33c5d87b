"""Run several trainings in one process, on threads that are scheduled cooperatively.

Only one thread runs at a time, with its own generators and CUDA stream. So each draws the numbers
that it would draw alone, while the updates that they queue on a GPU overlap.
"""

import io
import signal
import sys
import textwrap
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

_THREAD_STATE = threading.local()


class Task:
    """One thread's share of the state that torch and Python keep for the whole process."""

    def __init__(
        self, label: str, device: "torch.device", queue: deque["Task"], signals: list[int]
    ) -> None:
        import torch

        self.label, self.device, self.queue, self.signals = label, device, queue, signals
        self.wake_up, self.output = threading.Semaphore(0), redirect_stdout(io.StringIO())
        self.cpu_state = torch.get_rng_state()
        if device.type == "cuda":
            torch.cuda.init()
            self.cuda_generator = torch.cuda.default_generators[device.index or 0]
            self.cuda_state = self.cuda_generator.clone_state()

    def run(self, function: Callable[[], Any]) -> Any:
        import torch

        _THREAD_STATE.task = self
        try:
            self.acquire()
            if self.signals:
                sys.exit(128 + self.signals[0])
            if self.device.type == "cuda":
                torch.cuda.set_stream(torch.cuda.Stream(self.device))
            return function()
        finally:
            self.release(is_finished=True)

    def acquire(self) -> None:
        import torch

        self.wake_up.acquire()
        self.output = redirect_stdout(io.StringIO())
        self.output.__enter__()
        torch.set_rng_state(self.cpu_state)
        if self.device.type == "cuda":  # a graph keeps the state that it was captured with
            self.cuda_generator.graphsafe_set_state(self.cuda_state)

    def release(self, is_finished: bool) -> None:
        import torch

        try:
            self.cpu_state, output = torch.get_rng_state(), sys.stdout
            self.output.__exit__(None, None, None)
            if isinstance(output, io.StringIO) and output.tell():
                print(textwrap.indent(output.getvalue(), f"{self.label}: "), end="", flush=True)
        finally:
            self.queue.extend([] if is_finished else [self])
            if self.queue:
                self.queue.popleft().wake_up.release()


def get_current_task() -> Task | None:
    return getattr(_THREAD_STATE, "task", None)


def yield_to_next_task() -> None:
    if task := get_current_task():
        task.release(is_finished=False)
        task.acquire()


def run_tasks(
    functions: dict[str, Callable[[], Any]], device: "torch.device"
) -> dict[str, Future[Any]]:
    """Call `functions`, which are keyed by label, and return their completed futures."""
    queue: deque[Task] = deque()
    with defer_signals() as signals, ThreadPoolExecutor(len(functions)) as executor:
        queue.extend(Task(label, device, queue, signals) for label in functions)
        futures = {task.label: executor.submit(task.run, functions[task.label]) for task in queue}
        queue.popleft().wake_up.release()
    return futures


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM, so that a checkpoint never holds half an update."""
    if task := get_current_task():  # only the main thread can set handlers
        yield task.signals
        return
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    handlers = [
        signal.signal(number, lambda number, _: received.append(number)) for number in numbers
    ]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, handlers):
            signal.signal(number, handler)
