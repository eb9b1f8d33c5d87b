"""Count, time and log a stage's updates, and save or stop the run between them."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tqdm import tqdm

from uarl.datasets.experiment.graphs import Update, UpdateGraphs
from uarl.datasets.experiment.scheduler import get_current_task, yield_to_next_task

if TYPE_CHECKING:
    import torch

    from uarl.datasets.experiment.run import Run

CHECKPOINT_INTERVAL_SECONDS = 30
WARM_UP_UPDATES = 10  # excluded from `updates_per_second`, since they include compilation


class UpdateLoop:
    """An iteration is one update, or with `graph_updates` several."""

    yield_every = 32  # updates, after which another seed of this process runs

    def __init__(self, run: "Run", first: int, total: int, bar: tqdm, signals: list[int]) -> None:
        self.run, self.config, self.bar, self.signals = run, run.experiment.config, bar, signals
        self.step, self.total = first, total
        self.first_timed_step = first + min(WARM_UP_UPDATES, total - 1)
        self.graphs: UpdateGraphs | None = None
        self.wait_for_threads: Callable[[], None] = lambda: None

    def start_iteration(self, interval: int) -> int:
        """Returns its first step. It ends by the next multiple of `interval`."""
        import torch

        self.start_time, self.is_timed = time.perf_counter(), self.step >= self.first_timed_step
        until_log = self.config.log_every - self.run.progress.step % self.config.log_every
        self.count = 1
        self.max_count = min(self.total - self.step, interval - self.step % interval, until_log)
        if torch.cuda.is_initialized():  # the call imports the compiler, which takes seconds
            torch.compiler.cudagraph_mark_step_begin()
        return self.step

    def apply_updates(
        self, update: Update, tables: Sequence["torch.Tensor | None"], period: int, interval: int
    ) -> int:
        step, run = self.step, self.run
        if not self.config.graph_updates:
            run.losses = update(step, (step + 1) % period == 0, *tables)
            return step + 1
        if not self.graphs or self.graphs.update is not update:
            self.graphs = UpdateGraphs(update, next(run.agent.parameters()).device)
        limit = min(self.max_count, interval - step % interval, self.config.graph_updates)
        self.count = 1 << max(limit.bit_length() - 1, 0)  # powers of two need few graphs
        period_ends = tuple((step + 1 + offset) % period == 0 for offset in range(self.count))
        run.losses, is_replayed = self.graphs.apply(step, period_ends, tables)
        self.is_timed &= is_replayed
        return step + self.count

    def count_updates(self, is_last: bool = False) -> int:
        """Returns the next step."""
        run, progress = self.run, self.run.progress
        self.step += self.count
        progress.step += self.count
        progress.update_count += self.count
        if progress.step % self.config.log_every == 0 or is_last or self.step == self.total:
            run.log_metrics({name: loss.item() for name, loss in run.losses.items()})
        if self.is_timed:
            progress.timed_updates += self.count
            progress.timed_seconds += time.perf_counter() - self.start_time
        return self.step

    def finish_iteration(self, is_last: bool) -> None:
        run, progress = self.run, self.run.progress
        self.bar.update(self.count)
        checkpoint_age = time.monotonic() - run.checkpoint_time
        is_stopping = bool(self.signals)  # read once, so that a stop always follows a checkpoint
        if is_stopping or is_last or checkpoint_age > CHECKPOINT_INTERVAL_SECONDS:
            run.save_checkpoint()
        if is_stopping:
            print(f"Stopped at update {progress.update_count}. The same command resumes.")
            sys.exit(128 + self.signals[0])
        if get_current_task() and (is_last or self.step % self.yield_every < self.count):
            start_time = time.perf_counter()
            self.wait_for_threads()
            yield_to_next_task()
            progress.timed_seconds += (time.perf_counter() - start_time) * (self.is_timed > is_last)
