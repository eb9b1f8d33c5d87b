"""Write metrics to metrics.jsonl, and to wandb if it is enabled."""

import json
import os
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from uarl.datasets.experiment.config import TaskConfig
from uarl.datasets.experiment.scheduler import get_current_task
from uarl.datasets.storage.files import compute_digest, write_atomically


@dataclass(frozen=True)
class MetricsLogger:
    path: Path
    wandb_run: Any

    def log_row(self, row: dict[str, float]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        if self.wandb_run:
            self.wandb_run.log(row)

    def close(self, summary: dict[str, Any]) -> None:
        if self.wandb_run:
            self.wandb_run.summary.update(summary)
            self.wandb_run.finish()


def open_metrics(
    config: TaskConfig, directory: Path, rows: list[dict[str, float]]
) -> MetricsLogger:
    """Reset metrics.jsonl to `rows`, which discards any row newer than the checkpoint."""
    path = directory / "metrics.jsonl"
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows).encode())
    uses_wandb = config.wandb or "WANDB_SWEEP_ID" in os.environ
    return MetricsLogger(path, _start_wandb(config, directory) if uses_wandb else None)


def _start_wandb(config: TaskConfig, directory: Path) -> Any:
    """With no account it logs offline: there is no prompt, and nothing is sent."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb
    from requests.utils import get_netrc_auth

    settings = wandb.setup().settings  # from WANDB_MODE, `wandb offline` and `wandb disabled`
    has_account = (
        settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url)
    )
    is_anonymous = settings.mode == "online" and not has_account
    mode: Any = "offline" if is_anonymous else settings.mode
    id_path = directory / "wandb_id"  # a resumed run continues its wandb run
    if not id_path.exists():
        write_atomically(id_path, uuid.uuid4().hex.encode())
    shared = {k: v for k, v in asdict(config).items() if k not in ("seed", "out")}
    run = wandb.init(
        project=config.project,
        name=directory.name,
        group=f"{config.env}_{compute_digest(type(config).__module__, shared)[:6]}",  # its seeds
        id=id_path.read_text(),
        resume="allow" if mode == "online" else None,
        dir=directory,
        config=asdict(config),
        mode=mode,
        reinit="create_new" if get_current_task() else "default",
    )
    run.define_metric("*", step_metric="update")
    return run
