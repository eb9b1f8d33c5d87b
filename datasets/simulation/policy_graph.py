"""Policies stored as computation graphs: ONNX and `torch.export` files."""

import importlib.util
import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from uarl.datasets.simulation.policy import Controller
from uarl.datasets.simulation.simulator import Simulator
from uarl.datasets.storage.errors import InputError, require
from uarl.datasets.storage.files import compute_digest, write_atomically

Graph = Callable[[np.ndarray], np.ndarray]  # observations -> the first output
CONVERSION = "wrap it in a Python function and pass --policy my_module:act"


@dataclass(frozen=True)
class GraphPolicy:
    content: bytes
    suffix: str
    graph: Graph  # (rows, observation size) -> (rows, action size)

    def start_episodes(self, episode_count: int, rng: np.random.Generator) -> Controller:
        return lambda observations, _: self.graph(observations)

    def make_deterministic(self) -> "GraphPolicy":
        return self

    def compute_digest(self) -> str:
        return compute_digest(np.frombuffer(self.content, np.uint8))

    def store(self, stem: Path) -> Path:
        write_atomically(stem.with_suffix(self.suffix), self.content)
        return stem.with_suffix(self.suffix)


def load_graph_policy(path: Path, is_exported: bool, simulator: Simulator) -> GraphPolicy:
    content, graph, shape = _load_exported(path) if is_exported else _load_onnx(path)
    size, action_size = simulator.observation_size, len(simulator.low)
    require(
        shape in ((size,), (1, size), (None, size), (None, None)),
        f"its input has shape {shape}; {simulator.env_id} needs (rows, {size}), (1, {size}) or "
        f"({size},)",
    )

    def run_graph(observations: np.ndarray) -> np.ndarray:
        batches = [observations] if shape[0] is None else observations.reshape(-1, *shape)
        return np.concatenate([graph(each).ravel() for each in batches]).reshape(
            len(observations), -1
        )

    observations = np.array([simulator.reset({}, seed) for seed in range(3)], np.float32)
    actions = run_graph(observations)
    message = (
        f"its first output has {actions.shape[1]} columns; {simulator.env_id} needs {action_size}"
    )
    require(actions.shape[1] == action_size, message)
    require(np.isfinite(actions).all(), "it returns NaN or infinite actions")
    require(
        np.array_equal(actions, run_graph(observations)),
        f"it samples or keeps state. Export its deterministic action, or {CONVERSION}",
    )
    return GraphPolicy(content, ".pt2" if is_exported else ".onnx", run_graph)


def _load_onnx(path: Path) -> tuple[bytes, Graph, tuple[int | None, ...]]:
    is_installed = importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnx")
    require(is_installed, "ONNX needs an extra: pip install '.[onnx]' in the checkout")
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        content = onnx.load(path).SerializeToString()  # with any external weights embedded
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # the two libraries' errors have no narrower base class
        raise InputError(f"not a valid ONNX model ({str(error)[:100]})") from None
    inputs, output_name = session.get_inputs(), session.get_outputs()[0].name
    require(len(inputs) == 1, f"it has {len(inputs)} inputs, not one; {CONVERSION}")
    dtype = np.float64 if inputs[0].type == "tensor(double)" else np.float32
    shape = tuple(size if isinstance(size, int) else None for size in inputs[0].shape)
    return (
        content,
        lambda x: session.run([output_name], {inputs[0].name: x.astype(dtype)})[0],
        shape,
    )


def _load_exported(path: Path) -> tuple[bytes, Graph, tuple[int | None, ...]]:
    import torch

    content = path.read_bytes()
    _check_no_pickle(content)
    program = torch.export.load(io.BytesIO(content))
    names = program.graph_signature.user_inputs
    require(len(names) == 1, f"it has {len(names)} inputs, not one; {CONVERSION}")
    example = next(node for node in program.graph.nodes if node.name == names[0]).meta["val"]
    module: Any = program.module(check_guards=False)  # guards are Python source from the file

    @torch.no_grad()
    def run_module(observations: np.ndarray) -> np.ndarray:
        outputs = module(torch.tensor(observations, dtype=example.dtype))
        return torch.utils._pytree.tree_leaves(outputs)[0].numpy()

    return content, run_module, tuple(size if type(size) is int else None for size in example.shape)


def _check_no_pickle(content: bytes) -> None:
    """`torch.export.load` unpickles any entry that is not a plain tensor."""
    import torch

    message = f"it holds pickled objects or compiled code, which are not loaded; {CONVERSION}"
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for name in archive.namelist():
            require(not any(part in name for part in ("_obj_", "aotinductor")), message)
            if name.endswith("_config.json"):
                payloads = json.loads(archive.read(name))["config"].values()
                require(not any(payload["use_pickle"] for payload in payloads), message)
            elif name.endswith(".pt") and archive.getinfo(name).file_size:
                torch.load(io.BytesIO(archive.read(name)), "cpu", weights_only=True)
