import base64
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from uarl.datasets.simulation.distribution import ParameterDistribution
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.rollout import run_episodes
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import InputError

PENDULUM = "Pendulum-v1"  # three observations, and one action within ±2
OBSERVATIONS = np.random.default_rng(0).normal(size=(20, 3)).astype("f")


def compute_actions(name):
    policy = load_policy(name, get_simulator(PENDULUM)).make_deterministic()
    return policy.start_episodes(20, np.random.default_rng(0))(OBSERVATIONS, np.arange(20))


def make_network(activation=nn.ReLU):
    torch.manual_seed(0)
    layers = nn.Linear(3, 8), activation(), nn.Linear(8, 8), activation(), nn.Linear(8, 1)
    return nn.Sequential(*layers).requires_grad_(False)


def write_sb3_zip(path, modules, settings=None, **tensors):
    state = {
        f"{name}.{k}": v for name, module in modules.items() for k, v in module.state_dict().items()
    }
    torch.save(state | tensors, content := io.BytesIO())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("policy.pth", content.getvalue())
        archive.writestr("data", json.dumps({"policy_kwargs": {}} | (settings or {})))
    return path


def get_sac_modules(network):
    return {
        "actor.latent_pi": network[:4],
        "actor.mu": network[4],
        "actor.log_std": nn.Linear(8, 1),
    }


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.ELU, nn.SiLU, nn.LeakyReLU])
@pytest.mark.parametrize("algorithm", ["sac", "td3", "ppo"])
def test_sb3_zip_acts_as_its_network(tmp_path, algorithm, activation):
    network, settings = (
        make_network(activation),
        {"policy_kwargs": {"activation_fn": str(activation)}},
    )
    network[4].weight *= 30  # so that some actions reach the bounds
    modules = {
        "sac": get_sac_modules(network) | {"critic.qf0": network},
        "td3": {"actor.mu": network, "actor_target.mu": network},
        "ppo": {
            "mlp_extractor.policy_net": network[:4],
            "action_net": network[4],
            "value_net": network[4],
        },
    }[algorithm]
    tensors = {"log_std": torch.zeros(1)} if algorithm == "ppo" else {}
    path, outputs = (
        write_sb3_zip(tmp_path / "a.zip", modules, settings, **tensors),
        network(torch.tensor(OBSERVATIONS)),
    )
    expected = outputs.clamp(-2, 2) if algorithm == "ppo" else 2 * outputs.tanh()
    np.testing.assert_allclose(compute_actions(path), expected, atol=2e-5)
    stored = load_policy(path, get_simulator(PENDULUM)).store(tmp_path / "stored")
    np.testing.assert_array_equal(compute_actions(stored), compute_actions(path))
    with pytest.raises(InputError, match="does not fit Hopper-v4"):
        load_policy(path, get_simulator("Hopper-v4"))


def serialize(array):
    return {":serialized:": base64.b64encode(pickle.dumps(array)).decode()}


@pytest.mark.parametrize(
    "settings, tensors, cause",
    [
        ({"use_sde": True}, {}, "gSDE"),
        ({"policy_kwargs": {"features_extractor_class": "Mine"}}, {}, "features_extractor_class"),
        ({"policy_kwargs": {"activation_fn": "<class 'mine.ReLU'>"}}, {}, "activation"),
        ({"policy_class": {"__module__": "sb3_contrib.crossq.policies"}}, {}, "crossq"),
        ({"action_space": {"low": "[-1.]", "high": "[1.]"}}, {}, "action low"),
        ({}, {"actor.latent_pi.1.ra_mean": torch.ones(8)}, "ra_mean"),
        (
            {"_last_obs": serialize(np.ones(3, "f")), "_last_original_obs": serialize(np.ones(3))},
            {},
            "VecNormalize",
        ),
    ],
)
def test_sb3_zip_that_cannot_be_reproduced_is_refused(tmp_path, settings, tensors, cause):
    path = write_sb3_zip(tmp_path / "a.zip", get_sac_modules(make_network()), settings, **tensors)
    with pytest.raises(InputError, match=f"{cause}.*--policy my_module:act"):
        compute_actions(path)


@pytest.mark.parametrize("shape", [(3,), (1, 3), (None, 3)])
def test_exported_program_acts_as_its_network(tmp_path, shape):
    network, example = make_network(nn.GELU), torch.zeros([size or 4 for size in shape])
    dynamic_shapes = [{0: torch.export.Dim("rows")}] if shape[0] is None else None
    torch.export.save(
        torch.export.export(network, (example,), dynamic_shapes=dynamic_shapes), tmp_path / "a.pt2"
    )
    np.testing.assert_allclose(
        compute_actions(tmp_path / "a.pt2"), network(torch.tensor(OBSERVATIONS)), atol=1e-6
    )


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_exported_program_is_never_unpickled(tmp_path):
    torch.export.save(torch.export.export(make_network(), (torch.zeros(1, 3),)), tmp_path / "a.pt2")
    torch.save(CreatesFile(tmp_path / "marker"), payload := io.BytesIO())
    with (
        zipfile.ZipFile(tmp_path / "a.pt2") as source,
        zipfile.ZipFile(tmp_path / "b.pt2", "w") as copy,
    ):
        for name in source.namelist():
            copy.writestr(
                name, payload.getvalue() if "sample_inputs" in name else source.read(name)
            )
    with pytest.raises(InputError, match="b.pt2"):
        compute_actions(tmp_path / "b.pt2")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "operator, row_count", [("Tanh", "rows"), ("Tanh", 1), ("RandomNormalLike", 1)]
)
def test_onnx_model_acts_as_its_graph_unless_it_samples(tmp_path, operator, row_count):
    onnx = pytest.importorskip("onnx")
    weight, helper = np.float32([[1], [-2], [0.5]]), onnx.helper
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["y"]),
        helper.make_node(operator, ["y"], ["a"]),
    ]
    ports = [
        [helper.make_tensor_value_info(name, 1, [row_count, size])]
        for name, size in (("x", 3), ("a", 1))
    ]
    graph = helper.make_graph(nodes, "policy", *ports, [onnx.numpy_helper.from_array(weight, "w")])
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]),
        tmp_path / "a.onnx",
    )
    if operator == "Tanh":
        np.testing.assert_allclose(
            compute_actions(tmp_path / "a.onnx"), np.tanh(OBSERVATIONS @ weight), atol=1e-6
        )
    else:
        with pytest.raises(InputError, match="samples or keeps state"):
            compute_actions(tmp_path / "a.onnx")


CONTROLLERS = """
import numpy as np
total = 0.0

def stateless(observation):
    return -observation[2:]

def with_global(observation):
    global total
    total += observation[2]
    return [0.01 * total]

class WithAttribute:
    total = 0.0
    def __call__(self, observation):
        self.total += observation[2]
        return [0.01 * self.total]

instance = WithAttribute()

def sampling(observation):
    return np.random.normal(size=1)

def wrong_size(observation):
    return observation

def raising(observation):
    return observation[9]
"""


@pytest.mark.parametrize("name", ["stateless", "with_global", "WithAttribute", "instance"])
def test_function_policy_has_separate_state_in_each_episode(tmp_path, name):
    (tmp_path / "controllers.py").write_text(CONTROLLERS)
    policy = load_policy(f"{tmp_path}/controllers.py:{name}", get_simulator(PENDULUM))
    log = run_episodes(PENDULUM, policy, ParameterDistribution({}), 3, [0], 1, 10)
    for rows in log.get_episode_rows():
        speeds = log.observations[rows, 2]
        expected = -speeds if name == "stateless" else 0.01 * speeds.cumsum()
        np.testing.assert_allclose(log.actions[rows, 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "name, cause",
    [
        ("sampling", "it samples"),
        ("wrong_size", "returned 3 values"),
        ("raising", "IndexError"),
        ("absent", "AttributeError"),
    ],
)
def test_faulty_function_policy_is_named(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "faulty_controllers.py").write_text(CONTROLLERS)
    with pytest.raises(InputError, match=cause):
        compute_actions(f"faulty_controllers:{name}")
