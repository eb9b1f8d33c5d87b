"""Replay consecutive updates, with their sampling and schedules, as one CUDA graph."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

Losses = dict[str, "torch.Tensor"]
Update = Callable[..., Losses]  # (step, whether it ends a period, *tables)


class UpdateGraphs:
    """The graphs of one `update` function.

    A graph repeats fixed operations at fixed addresses. So `update` gets its step as a tensor, and
    each table as a buffer that is padded with ones, which cumulative probabilities never select.
    """

    def __init__(self, update: Update, device: "torch.device") -> None:
        import torch

        self.update, self.step = update, torch.zeros((), dtype=torch.float64, device=device)
        self.replays: dict[tuple[bool, ...], Callable[[], Losses]] = {}
        self.tables: dict[int, torch.Tensor | None] = {}  # the last that each buffer was given
        self.buffers: dict[int, torch.Tensor | None] = {}
        self.pool: Any = None  # of memory; shared, since only one of the graphs runs at a time

    def apply(
        self, step: int, period_ends: tuple[bool, ...], tables: Sequence["torch.Tensor | None"]
    ) -> tuple[Losses, bool]:
        """One update for each of `period_ends`. Returns the last losses, and whether a stored
        graph was replayed. A table must be replaced, not modified in place."""
        for index, table in enumerate(tables):
            if index not in self.tables or table is not self.tables[index]:
                self._load_table(index, table)
        self.step.fill_(step)
        if period_ends in self.replays:
            return self.replays[period_ends](), True
        update, first_step, buffers = self.update, self.step, list(self.buffers.values())

        def apply_updates() -> Losses:
            for offset, is_period_end in enumerate(period_ends):
                losses = update(first_step + offset, is_period_end, *buffers)
            return losses

        losses, self.replays[period_ends] = self.run_and_capture(apply_updates)
        return losses, False

    def run_and_capture(
        self, function: Callable[[], Losses]
    ) -> tuple[Losses, Callable[[], Losses]]:
        """The result of one call, which also compiles, and a function that repeats the call."""
        import torch

        losses = function()
        if not self.step.is_cuda:
            return losses, function
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # cuBLAS has one workspace for each stream, so concurrent seeds each capture on their own.
        own_stream: Any = None if stream == torch.cuda.default_stream() else stream
        with torch.cuda.graph(graph, self.pool, own_stream, capture_error_mode="thread_local"):
            outputs = function()  # recorded, and not executed
        self.pool = graph.pool()

        def replay_graph() -> Losses:
            graph.replay()
            return outputs

        return losses, replay_graph

    def _load_table(self, index: int, table: "torch.Tensor | None") -> None:
        self.tables[index], buffer = table, self.buffers.get(index)
        if table is None or buffer is None or len(table) > len(buffer):
            self.replays, self.pool = {}, None
            buffer = None if table is None else table.new_ones(2 * len(table), *table.shape[1:])
            self.buffers[index] = buffer
        if table is not None and buffer is not None:
            buffer[: len(table)], buffer[len(table) :] = table, 1
