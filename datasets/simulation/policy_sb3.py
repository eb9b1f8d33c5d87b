"""Read the actor of a Stable-Baselines3 SAC, TQC, TD3 or PPO zip, with no unpickling."""

import base64
import io
import json
import pickletools
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from uarl.datasets.simulation.policy import ACTIVATIONS, MLPPolicy
from uarl.datasets.storage.errors import require

POLICY_MODULES = r"stable_baselines3\.(sac|td3|common)\.policies|sb3_contrib\.tqc\.policies"
SUPPORTED_OPTIONS = {  # of `policy_kwargs`
    *("activation_fn", "net_arch", "use_sde", "log_std_init", "ortho_init", "use_expln"),
    *("n_critics", "n_quantiles", "optimizer_class", "optimizer_kwargs", "clip_mean"),
    *("share_features_extractor", "normalize_images", ":type:", ":serialized:"),
}
CRITIC_PREFIXES = ("critic", "actor_target.", "value_net.", "mlp_extractor.value_net.")
CONVERSION = (
    "so it cannot be reproduced exactly. Pass --policy my_module:act, with a function "
    "act(observation) that normalizes the observation as in training and returns "
    "model.predict(observation, deterministic=True)[0]"
)


def read_sb3_policy(path: Path, uniform: MLPPolicy) -> MLPPolicy:
    """`uniform` is the task's uniform random policy, which supplies the action bounds."""
    import torch  # slow to import

    with zipfile.ZipFile(path) as archive:
        settings = json.loads(archive.read("data"))
        state = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
    tensors = {k: value.numpy() for k, value in state.items() if not k.startswith(CRITIC_PREFIXES)}
    is_on_policy = "action_net.weight" in tensors
    _check_settings(settings, uniform)
    has_statistics = _detect_vec_normalize(path, settings, is_on_policy)
    require(not has_statistics, f"it was trained with VecNormalize, {CONVERSION}")

    def pop_layer(name: str) -> tuple[np.ndarray, np.ndarray]:
        return np.ascontiguousarray(tensors.pop(f"{name}.weight").T), tensors.pop(f"{name}.bias")

    def pop_sequence(prefix: str) -> list[tuple[np.ndarray, np.ndarray]]:
        """Linear layers alternate with activations, so they have the even indices."""
        layers: list[tuple[np.ndarray, np.ndarray]] = []
        while tensors.get(f"{prefix}.{2 * len(layers)}.weight", np.zeros(1)).ndim == 2:
            layers.append(pop_layer(f"{prefix}.{2 * len(layers)}"))
        return layers

    if is_on_policy:  # a Gaussian in the task's units, with a constant log-std, then clipped
        layers, (weight, bias) = pop_sequence("mlp_extractor.policy_net"), pop_layer("action_net")
        centre, radius = (uniform.high + uniform.low) / 2, (uniform.high - uniform.low) / 2
        bias = np.r_[(bias - centre) / radius, tensors.pop("log_std") - np.log(radius)]
        layers.append((np.hstack([weight / radius, 0 * weight]), bias))
    elif "actor.log_std.weight" in tensors:  # SAC and TQC
        layers = pop_sequence("actor.latent_pi")
        weights, biases = zip(pop_layer("actor.mu"), pop_layer("actor.log_std"))
        layers.append((np.hstack(weights), np.concatenate(biases)))
    else:  # TD3
        layers = pop_sequence("actor.mu")
    require(layers and not tensors, f"it has the layer {next(iter(tensors), '?')}, {CONVERSION}")

    default = "Tanh" if is_on_policy else "ReLU"
    activation = settings.get("policy_kwargs", {}).get("activation_fn", default)
    activation = re.sub(r"<class 'torch\.nn\.modules\.activation\.(\w+)'>", r"\1", activation)
    require(activation in ACTIVATIONS, f"its activation is {activation}, {CONVERSION}")
    mean = np.zeros(len(layers[0][0]), np.float32)
    return MLPPolicy(
        layers, mean, mean + 1, uniform.low, uniform.high, not is_on_policy, activation
    )


def _check_settings(settings: dict[str, Any], uniform: MLPPolicy) -> None:
    options = ", ".join(settings.get("policy_kwargs", {}).keys() - SUPPORTED_OPTIONS)
    require(not options, f"its policy_kwargs set {options}, {CONVERSION}")
    require(not settings.get("use_sde"), f"it uses gSDE, {CONVERSION}")
    if module := settings.get("policy_class", {}).get("__module__"):
        require(re.fullmatch(POLICY_MODULES, module), f"its class is from {module}, {CONVERSION}")
    for key in ("low", "high"):
        if text := settings.get("action_space", {}).get(key):
            bounds, expected = np.array(text.strip("[]").split(), float), getattr(uniform, key)
            is_equal = bounds.shape != expected.shape or np.allclose(bounds, expected)
            require(is_equal, f"its action {key} is {text} and the task's {expected}, {CONVERSION}")


def _detect_vec_normalize(path: Path, settings: dict[str, Any], is_on_policy: bool) -> bool:
    """The zip does not record VecNormalize, but its last raw and processed observations differ."""
    if "_last_original_obs" not in settings:
        return False
    raw, processed = (_list_constants(settings[key]) for key in ("_last_original_obs", "_last_obs"))
    if raw and processed and is_on_policy:
        return {x for x in raw if type(x) is bytes} != {x for x in processed if type(x) is bytes}
    # An off-policy model always stores both, a step apart. VecNormalize casts one to float32.
    is_cast = "f8" in raw and "f4" in processed
    candidates = [*path.parent.glob("*.pkl"), *path.with_suffix("").glob("*.pkl")]
    return is_cast or any(re.search(r"vec_?norm", each.name.lower()) for each in candidates)


def _list_constants(entry: dict[str, str] | None) -> list[Any]:
    """The literals in a serialized entry. `pickletools` parses it without running it."""
    if not entry:
        return []
    operations = pickletools.genops(base64.b64decode(entry[":serialized:"]))
    return [bytes(value) if type(value) is bytearray else value for _, value, _ in operations]
