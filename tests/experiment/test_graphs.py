"""All of `graph_updates` but CUDA's own capture, which a recording of torch's calls replaces."""

import os
import signal

import pytest
import torch
from helpers import ALGORITHMS, is_same_run, make_reach_config, train_script
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from uarl.datasets.experiment.graphs import UpdateGraphs
from uarl.datasets.experiment.run import Run


class RecordedGraph(TorchDispatchMode):
    """As in a CUDA graph, a replay reuses the recorded tensors and Python values."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a graph cannot sync"
        result = function(*arguments, **(keywords or {}))
        if not function.is_view:
            self.calls.append((function, arguments, keywords or {}, tree_leaves(result)))
        return result

    def replay(self):
        with torch.no_grad():
            for function, arguments, keywords, outputs in self.calls:
                for output, value in zip(outputs, tree_leaves(function(*arguments, **keywords))):
                    if output is not None and output is not value:
                        output.copy_(value)


@pytest.fixture
def replays(monkeypatch):
    replayed_graphs = []

    def run_and_record(graphs, function):
        with RecordedGraph() as graph:
            losses = function()

        def replay_graph():
            replayed_graphs.append(graph)
            graph.replay()
            return losses

        return losses, replay_graph

    monkeypatch.setattr(UpdateGraphs, "run_and_capture", run_and_record)
    return replayed_graphs


@pytest.mark.parametrize(
    "name, changes",
    [(name, {}) for name in ALGORITHMS]
    + [("uarl_td3bc", dict(online=False, actor_every=3))]
    + [("uarl_awac", dict(balanced_replay=False, replay_size=150))],
)
def test_replayed_updates_match_single_ones(name, changes, replays, tmp_path):
    """The rates anneal and the replay outgrows its buffer, and intervals split the graphs."""
    settings = make_reach_config(**changes)
    train_script(name, tmp_path / "single", **settings)
    assert not replays
    train_script(name, tmp_path / "graphs", **settings, graph_updates=4)
    assert len(replays) > 5 and is_same_run(tmp_path / "single", tmp_path / "graphs")


def test_a_run_resumes_with_another_graph_size(replays, tmp_path, monkeypatch):
    train_script("uarl_td3bc", tmp_path / "whole", **make_reach_config())
    log_metrics = Run.log_metrics

    def log_and_interrupt(run, values):
        log_metrics(run, values)
        if run.progress.update_count in (13, 34):
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Run, "log_metrics", log_and_interrupt)
    for count in (4, 0):
        with pytest.raises(SystemExit):
            train_script(
                "uarl_td3bc", tmp_path / "pieces", **make_reach_config(graph_updates=count)
            )
    train_script("uarl_td3bc", tmp_path / "pieces", **make_reach_config(graph_updates=8))
    assert is_same_run(tmp_path / "whole", tmp_path / "pieces")


def test_a_recording_freezes_python_values_and_follows_tensors(replays):
    scales = [1.0]

    def update(step, is_period_end, table):
        return {"value": scales[0] * (step + table[0])}

    graphs = UpdateGraphs(update, torch.device("cpu"))
    graphs.apply(0, (False, True), [torch.zeros(2)])
    scales[0] = 100.0
    losses, is_replayed = graphs.apply(5, (False, True), [torch.full((3,), 2.0)])
    assert is_replayed and losses["value"].item() == 8
