"""Run a grid of scripts, configs, seeds and overrides, on this machine's cores or on Slurm.

    python scripts/launch.py --scripts "[uarl_awac, uarl_td3bc]" --configs "[ant_mass]" \\
        --seeds "[0, 1, 2]" --grid "{diversity: [none, repel]}" --out runs/ablation

The same command skips finished runs and resumes the rest. Exit status 1 means that some failed.
"""

import hashlib
import importlib.util
import itertools
import json
import math
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from uarl.datasets.experiment.code_versions import compute_code_version
from uarl.datasets.experiment.config import MAX_SEEDS
from uarl.datasets.experiment.options import (
    BOOLEANS,
    find_config,
    list_algorithms,
    parse_config,
    run_script,
)
from uarl.datasets.simulation.rollout import count_cores
from uarl.datasets.storage.errors import RunError, require
from uarl.datasets.storage.files import compute_digest, write_json
from uarl.scripts.finished_run import import_file

MAX_JOBS = 20_000
POLL_SECONDS, MAX_POLL_FAILURES = 10, 60


@dataclass
class Config:
    scripts: list[str]  # shipped names or paths
    configs: list[str]  # shipped names or paths
    out: str  # each run gets a directory in here
    seeds: list[int] = field(default_factory=lambda: [0])
    grid: dict[str, list[Any]] = field(default_factory=dict)  # values to try for each field
    # Further values for single scripts, as {edac: {critics: [10, 50]}}
    script_grids: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    jobs: int | None = None  # runs at once; default: one for each core
    seeds_per_process: int = 1  # seeds that train together, as with --seeds; for a GPU
    table: bool = False  # when all have finished, write make_table.py's files in `out`
    slurm: bool = False  # submit a job array through submitit
    slurm_options: dict[str, Any] = field(default_factory=dict)  # as {partition: gpu, time: 600}


@dataclass
class Job:
    command: list[str]
    directory: Path
    digest: str  # of the arguments, the code, and every input file
    seed: int = 0
    siblings: list["Job"] = field(default_factory=list)  # other seeds that its process trains

    def __call__(self) -> None:
        jobs, command = [self, *self.siblings], self.command
        if self.siblings:
            seeds, template = [job.seed for job in jobs], f"{self.get_directory_stem()}{{seed}}"
            command = [*command, f"--seeds={seeds}", f"--out={template}"]
        result_times = [job.get_result_time() for job in jobs]
        for job in jobs:
            job.directory.mkdir(parents=True, exist_ok=True)
        with (self.directory / "log.txt").open("a") as log:
            self.process = process = subprocess.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:  # `wait` would hold a lock that `stop` needs in a handler
            time.sleep(0.1)
        for job, result_time in zip(jobs, result_times):
            if job is not self:
                with (job.directory / "log.txt").open("a") as log:
                    print(f"See {self.directory / 'log.txt'}", file=log)
            if not process.returncode or (self.siblings and job.get_result_time() != result_time):
                record = {"arguments": job.command[2:], "digest": job.digest}
                write_json(job.directory / "command.json", record)

    def get_directory_stem(self) -> str:
        return str(self.directory).removesuffix(str(self.seed))

    def get_result_time(self) -> int | None:
        path = self.directory / "result.json"
        return path.stat().st_mtime_ns if path.exists() else None

    def stop(self) -> None:
        """The script saves a checkpoint when it is told to end."""
        if process := vars(self).pop("process", None):
            process.terminate()
            process.wait(timeout=80)

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or at the time limit, and requeues what it returns."""
        import submitit

        self.stop()
        return submitit.helpers.DelayedSubmission(self)

    def is_finished(self) -> bool:
        """Refuses a result that other code or inputs produced."""
        record = self.directory / "command.json"
        if not (record.exists() and (self.directory / "result.json").exists()):
            return False
        expected = {"arguments": self.command[2:], "digest": self.digest}
        require(
            json.loads(record.read_bytes()) == expected,
            f"{self.directory} holds a result of other code, arguments or input files; remove it, "
            "or choose another --out",
        )
        return True


@cache
def hash_file(path: Path, modification_time: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_job_digest(config: Any) -> str:
    names = [config.target, config.dataset, config.policy, config.env.rpartition(":")[0]]
    names += [config.policy.rpartition(":")[0]]
    inputs = [Path(name).expanduser() for name in names if name]
    paths = sorted(x for path in inputs for x in (path, *path.rglob("*")) if x.is_file())
    hashes = [hash_file(path, path.stat().st_mtime_ns) for path in paths]
    return compute_digest(asdict(config), compute_code_version(type(config)), hashes)


def make_jobs(config: Config) -> list[Job]:
    """Every job's arguments are checked here, before any starts."""
    unknown = ", ".join(config.script_grids.keys() - set(config.scripts))
    require(not unknown, f"script_grids has {unknown}, which is not in scripts")
    jobs: list[Job] = []
    for script in config.scripts:
        path = list_algorithms().get(script) or Path(script).resolve()
        overrides = config.grid | config.script_grids.get(script, {})
        require(
            not {"out", "seed", "seeds", "config"} & {*overrides},
            "a grid cannot set out, seed or config",
        )
        config_class = import_file(str(path)).Config
        axes: list[list[Any]] = [config.configs, config.seeds, *overrides.values()]
        is_too_large = len(jobs) + math.prod(map(len, axes)) > MAX_JOBS
        require(not is_too_large, f"the grid has over {MAX_JOBS:,} runs")
        grid = itertools.product(*axes)
        for task, seed, *values in grid:
            file = find_config(task if Path(task).suffix else f"{task}.yaml").resolve()
            texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
            varied_fields = [
                f"{k}={text}" for k, text in zip(overrides, texts) if len(overrides[k]) > 1
            ]
            name = "_".join([path.stem, file.stem, *varied_fields])
            if not re.fullmatch(r"[\w.=+-]{1,120}", name):
                name = re.sub(r"[^\w.=+-]+", "-", name)[:100] + "_" + compute_digest(name)[:6]
            directory = Path(config.out, f"{name}_seed{seed}").resolve()
            arguments = [f"--config={file}", f"--seed={seed}", f"--out={directory}"]
            arguments += [f"--{key}={text}" for key, text in zip(overrides, texts)]
            arguments += [] if "threads" in overrides else ["--threads=1"]
            run_config = parse_config(config_class, arguments)
            require(not run_config.seeds, f"{file} sets seeds: give them to launch.py instead")
            command = [sys.executable, str(path), *arguments]
            jobs.append(Job(command, directory, compute_job_digest(run_config), seed))
    require(jobs, "the grid is empty")
    require(len({job.directory for job in jobs}) == len(jobs), "two jobs of the grid share a name")
    return jobs


def group_seeds(jobs: list[Job], size: int) -> list[Job]:
    """One job for each `size` jobs that differ only in their seed."""
    require(1 <= size <= MAX_SEEDS, f"seeds_per_process must be 1 to {MAX_SEEDS}, not {size}")
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.get_directory_stem(), []).append(job)
    return [
        replace(group[first], siblings=group[first + 1 : first + size])
        for group in groups.values()
        for first in range(0, len(group), size)
    ]


def run_locally(jobs: list[Job], parallel_count: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    pool = ThreadPoolExecutor(parallel_count)
    try:
        list(tqdm(pool.map(Job.__call__, jobs), "runs", len(jobs), disable=None))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for job in jobs:
            job.stop()


def run_on_slurm(jobs: list[Job], config: Config) -> None:
    extra = "--slurm needs an extra: pip install '.[slurm]' in the checkout"
    require(importlib.util.find_spec("submitit"), extra)
    require(shutil.which("sbatch"), "--slurm: sbatch is not on the PATH")
    import submitit

    executor = submitit.SlurmExecutor(Path(config.out, "slurm"), max_num_timeout=100)
    options = {key: parse_slurm_option(key, x) for key, x in config.slurm_options.items()}
    defaults = {"time": 240, "cpus_per_task": 1, "array_parallelism": config.jobs or 256}
    executor.update_parameters(**defaults | options, job_name="uarl")
    with executor.batch():
        submitted = [executor.submit(job) for job in jobs]
    array = submitted[0].job_id.split("_")[0]
    print(f"Submitted Slurm array {array}", flush=True)
    wait_for_array(array)


def parse_slurm_option(key: str, value: Any) -> Any:
    """submitit needs typed values, and `time` in minutes to signal a job before its limit."""
    text = str(value).strip()
    if key == "time" and not text.isdigit():
        match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text)
        require(match, f"slurm_options.time must be minutes or [DAYS-]HH:MM:SS, not {text}")
        assert match is not None
        days, hours, minutes, seconds = (int(each or 0) for each in match.groups())
        return 60 * (24 * days + hours) + minutes + bool(seconds)
    return int(text) if text.isdigit() else BOOLEANS.get(text.lower(), value)


def wait_for_array(array: str) -> None:
    """Poll the queue: submitit's own waiting needs sacct, which not every cluster has."""
    command, failure_count = ["squeue", "--noheader", "--me", "--format=%F"], 0
    while True:
        process = subprocess.run(command, capture_output=True, text=True)
        failure_count = failure_count + 1 if process.returncode else 0
        if failure_count == MAX_POLL_FAILURES:
            raise RunError(f"squeue fails, and array {array} may still run: {process.stderr}")
        if not failure_count and array not in process.stdout.split():
            return
        time.sleep(POLL_SECONDS)


def main(config: Config) -> None:
    jobs = make_jobs(config)
    pending = [job for job in jobs if not job.is_finished()]
    processes = group_seeds(pending, config.seeds_per_process)
    print(f"{len(jobs)} runs, of which {len(jobs) - len(pending)} are finished", flush=True)
    if pending and config.slurm:
        run_on_slurm(processes, config)
    elif pending:
        run_locally(processes, config.jobs or count_cores())
    failed = [job for job in pending if not job.is_finished()]
    for job in failed:
        log = job.directory / "log.txt"
        lines = log.read_text("utf-8", "replace").splitlines() if log.exists() else []
        print(f"failed: {job.directory.name}: {lines[-1] if lines else 'no output'}")
    print(f"{len(jobs) - len(failed)} finished, {len(failed)} failed")
    if config.table and not failed:
        from uarl.scripts import make_table  # matplotlib is slow to import

        make_table.main(make_table.Config(config.out))
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    run_script(main, Config, __doc__)
