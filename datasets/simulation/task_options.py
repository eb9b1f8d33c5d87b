"""Options in a task's id, as in "Hopper-v5?reset_noise_scale=0.1&max_episode_steps=500"."""

import json
from typing import Any
from urllib.parse import parse_qsl, urlencode

from uarl.datasets.storage.errors import InputError


def split_options(env_id: str) -> tuple[str, dict[str, Any]]:
    """The id without options, and the keyword arguments for `gym.make`. Each value is JSON."""
    name, _, query = env_id.partition("?")
    try:
        return name, {key: json.loads(text) for key, text in parse_qsl(query, strict_parsing=True)}
    except ValueError:
        message = 'options must be name=value, joined by &, with values such as 0.1, true or "text"'
        raise InputError(f"env {env_id}: {message}") from None


def join_options(name: str, options: dict[str, Any]) -> str:
    query = urlencode({key: json.dumps(value) for key, value in sorted(options.items())})
    return f"{name}?{query}" if query else name
