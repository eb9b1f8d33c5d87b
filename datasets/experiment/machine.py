"""Select the device, precision, threads and compilation.

Torch is imported inside the functions, so that generating data never waits for it.
"""

import ctypes
import os
import platform
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uarl.datasets.experiment.config import TaskConfig
from uarl.datasets.experiment.scheduler import get_current_task
from uarl.datasets.storage.errors import require

if TYPE_CHECKING:
    import torch

MAX_WEIGHT_COUNT = 100_000_000  # with its optimizer and copies, about 3 GB


def set_up_torch(config: TaskConfig) -> tuple["torch.device", "torch.dtype"]:
    """The device, and the type for matrix products: bfloat16 only where it is done in hardware."""
    import torch

    cuda = torch.cuda.is_available()
    device = torch.device(config.device.replace("auto", "cuda" if cuda else "cpu"))
    if device.type == "cuda":
        device_count = torch.cuda.device_count()
        require(
            (device.index or 0) < device_count,
            f"device {device}: this machine has {device_count} CUDA devices",
        )
        torch.cuda.set_device(device.index or 0)
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    # Default to one thread: two runs that oversubscribe the same cores are ten times slower.
    torch.set_num_threads(config.threads or 1)
    if platform.libc_ver()[0] == "glibc":
        # By default malloc returns freed activations to the kernel, and page-faults them in again.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
    use_bfloat16 = config.precision == "bfloat16" or (config.precision == "auto" and has_bfloat16)
    return device, torch.bfloat16 if use_bfloat16 else torch.float32


def check_weight_count(count: int) -> None:
    message = f"a network has {count:,} weights, and the limit is {MAX_WEIGHT_COUNT:,}"
    require(count <= MAX_WEIGHT_COUNT, f"{message}: lower width, a depth or critics")


def make_compile_fn(
    config: TaskConfig, agent: "torch.nn.Module", min_update_count: int
) -> Callable[..., Any]:
    """A decorator for a whole update (forward, backward and optimizer): it flushes denormals,
    and compiles the update if the run is long enough."""
    import torch

    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    has_compiler = has_headers and bool(shutil.which(os.environ.get("CXX", "g++")))
    message = "compile needs a C++ compiler and Python's headers: install g++ and python3-dev"
    require(has_compiler or not config.compile, message)
    later_stages = 6 if config.online else 2 * config.in_loop  # does not change on resume
    is_long_run = config.steps + later_stages * config.finetune_steps >= min_update_count
    if not (has_compiler and is_long_run if config.compile is None else config.compile):
        return flush_denormals()
    select_compile_cache(torch.backends.cpu.get_cpu_capability())
    if not get_current_task():  # seeds that train together share their compiled code
        torch._dynamo.reset()  # graphs of an earlier run in this process count against a limit
    torch._dynamo.config.trace_autograd_ops = True
    on_gpu = next(agent.parameters()).is_cuda
    # The compiler's own CUDA graphs cannot be captured, and work on the main thread only.
    has_own_graphs = on_gpu and not (config.graph_updates or get_current_task())
    options: dict[str, Any] = {"triton.cudagraphs": has_own_graphs, "cpp_wrapper": not on_gpu}
    options["fallback_random"] = not on_gpu  # the compiler's own generator is 20 times slower there
    # A changed setting or input recompiles. Checking every parameter and function too costs 5%.
    guarded_types = (bool, int, float, str, type(None), torch.Tensor)
    options["guard_filter_fn"] = lambda guards: [
        (each.has_value and type(each.value) in guarded_types) for each in guards
    ]
    options["size_asserts"] = False
    compile_fn = torch.compile(fullgraph=True, dynamic=False, options=options)
    return lambda update: flush_denormals()(compile_fn(update))


def select_compile_cache(instruction_set: str) -> None:
    """Code that was cached for one instruction set aborts the process on another, so each gets a
    subdirectory of torch's cache."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    directory = Path(cache_dir())
    root = directory.parent if directory.name.startswith("uarl_") else directory
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(root / f"uarl_{instruction_set}")


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Denormal numbers slow a trained update up to 3.4 times on Intel processors. The mode is
    restored afterwards, since it would change MuJoCo's results on this thread."""
    import torch

    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
