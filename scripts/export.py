"""Export a finished run as one file that runs without this project.

    python scripts/export.py --run DIR --out policy.pt2     # torch.export
    python scripts/export.py --run DIR --out policy.onnx

The model maps raw float32 observations (rows, size) to: actions in the task's units, the critics'
variance for each row, and the threshold for an episode's median variance.
"""

import importlib.util
import io
import logging
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from uarl.datasets.experiment.actor import export_module, matches_actor
from uarl.datasets.experiment.options import run_script
from uarl.datasets.experiment.policy_files import list_run_files
from uarl.datasets.simulation.policy_loading import load_policy
from uarl.datasets.simulation.simulator import get_simulator
from uarl.datasets.storage.errors import RunError, require
from uarl.datasets.storage.files import check_outputs, write_atomically
from uarl.scripts.finished_run import open_run

OUTPUT_NAMES = ["action", "variance", "threshold"]


@dataclass
class Config:
    run: str  # a finished run's directory
    out: str | None = None  # an .onnx file, or else torch.export; default: policy.pt2 in `run`
    script: str | None = None  # the fork that trained the run, if its networks differ from ours


class PolicyWithUncertainty(nn.Module):
    def __init__(self, deployed: nn.Module, threshold: float) -> None:
        super().__init__()
        self.deployed, self.threshold = deployed, nn.Buffer(torch.tensor(threshold))

    def forward(self, observation: Tensor) -> tuple[Tensor, ...]:
        return *self.deployed(observation), self.threshold.clone()


def serialize_program(program: torch.export.ExportedProgram, is_onnx: bool) -> bytes:
    if not is_onnx:
        torch.export.save(program, content := io.BytesIO())
        return content.getvalue()
    is_installed = importlib.util.find_spec("onnxscript")
    require(is_installed, "ONNX needs an extra: pip install '.[onnx]' in the checkout")
    logging.getLogger("torch.onnx").setLevel(
        logging.ERROR
    )  # it lists torchvision's absent operators
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model = torch.onnx.export(
            program, input_names=["observation"], output_names=OUTPUT_NAMES, verbose=False
        )
    assert model is not None
    return model.model_proto.SerializeToString()


def main(config: Config) -> None:
    run = open_run(config.run, config.script)
    path = (Path(config.out) if config.out else Path(config.run, "policy.pt2")).expanduser()
    check_outputs(
        [path],
        [*list_run_files(run.directory), config.script, run.config.target, run.config.dataset],
    )
    program = export_module(PolicyWithUncertainty(run.deployed, run.stage.threshold), run.deployed)
    content = serialize_program(program, path.suffix.lower() == ".onnx")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, path.name).write_bytes(content)
        exported = load_policy(Path(directory, path.name), get_simulator(run.config.env))
    if not matches_actor(exported, run.deployed):
        raise RunError(
            "the exported actions differ from the trained actor's, so nothing was written"
        )
    write_atomically(path, content)
    verdict = run.stage.verdict
    if verdict and verdict.policy:
        source = run.policy_file.file
        print(f"Wrote {path}. It acts as {source}, whose verdict was {verdict.decision}.")
    else:
        print(f"Wrote {path}. It has no current verdict: run scripts/verify.py.")


if __name__ == "__main__":
    run_script(main, Config, __doc__)
