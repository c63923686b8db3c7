"""Chooses the device, applies the settings that a measurement depends on, and describes the machine."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
import torch

import cnnbench
from cnnbench.errors import BadInput
from cnnbench.measure.allocator import keep_freed_memory
from cnnbench.measure.load import usable_cores
from cnnbench.measure.telemetry import Card
from cnnbench.pools import WORKER_FLAG
from cnnbench.records import Machine, Profile, Settings
from cnnbench_layers import choosing_for_graphs


def resolve_settings(device: str, dtype: str, threads: int | None, tf32: bool | None, **more: Any) -> Settings:
    """Fill in what was left open, and refuse what this machine cannot do."""
    device = _resolve_device(device.lower())
    has_tf32 = device != "cpu" and dtype == "float32" and torch.cuda.get_device_capability(device) >= (8, 0)
    if tf32 and not has_tf32:
        raise BadInput(
            f"--tf32 applies to float32 on GPUs from Ampere on, and this is {dtype} on {device}. Leave it out."
        )
    tf32 = has_tf32 if tf32 is None else tf32  # on is torch's default for convolutions
    cores = len(usable_cores())
    if threads is not None and threads > cores:
        raise BadInput(f"--threads {threads} is more than the {cores} cores that this process may use.")
    return Settings(device, dtype, threads or min(cores, torch.get_num_threads()), tf32, **more)


def _resolve_device(name: str) -> str:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return "cpu"
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", name)
    if match is None:
        raise BadInput(f"Unknown device {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        cause = "no GPU or driver was found" if torch.version.cuda else "this build of torch has no CUDA support"
        raise BadInput(f"Device {name} is not available: {cause}. Use --device cpu.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise BadInput(f"Device {name} is not available: the last visible GPU is cuda:{count - 1}.")
    return f"cuda:{index}"


@contextmanager
def configured(settings: Settings, graphs: bool = False) -> Iterator[torch.device]:
    """Apply the settings, and restore torch's own afterwards. With `graphs`, the work will be captured."""
    device, cudnn, matmul = torch.device(settings.device), torch.backends.cudnn, torch.backends.cuda.matmul
    keep_freed_memory()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(settings.threads)
        stack.enter_context(choosing_for_graphs(graphs))
        flags = (cudnn, "benchmark", True), (cudnn, "allow_tf32", settings.tf32), (matmul, "allow_tf32", settings.tf32)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            for owner, name, value in flags:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield device


def card_of(device: torch.device) -> Card:
    return Card(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text() if info.exists() else "", re.MULTILINE))
    name = fields.get("model name") or platform.processor() or platform.machine()
    # Virtual machines often hide the model's name, but not its numbers.
    if "cpu family" in fields and not re.search(r"\d", name):
        return f"{name} (family {fields['cpu family']}, model {fields['model']})"
    return name


def _installed_version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def host() -> str | None:
    """This machine's name if it is a cluster's worker. A profile from one machine can be shared without it."""
    return platform.node() if os.environ.get(WORKER_FLAG) else None


def describe_machine(device: torch.device) -> Machine:
    versions = {"cnnbench": cnnbench.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    libraries = {name: _installed_version(name) for name in ("numba", "numpy", "triton", "fvcore")}
    gpu: dict[str, Any] = {}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        libraries |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
        gpu = {"gpu": card.name, "gpu_memory_bytes": card.total_memory, "gpu_uuid": str(card.uuid)}
    return Machine(
        processor=_processor(),
        cores=len(usable_cores()),
        memory_bytes=psutil.virtual_memory().total,
        system=f"{platform.system()} {platform.machine()}",
        instruction_set=torch.backends.cpu.get_cpu_capability(),
        allocator="glibc, keeping freed memory" if keep_freed_memory() else "system default",
        versions={**versions, **libraries},
        driver=card_of(device).driver(),
        host=host(),
        **gpu,
    )


def profile_of(kind: str, machine: Machine, **content: Any) -> Profile:
    return Profile(kind, datetime.now(UTC).isoformat(timespec="seconds"), machine, **content)


def new_profile(kind: str, device: str, **content: Any) -> Profile:
    return profile_of(kind, describe_machine(torch.device(device)), **content)
