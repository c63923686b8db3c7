"""On what, and when, a profile was measured."""

from cnnbench.records import Machine, Profile, Settings
from cnnbench.report.document import Notes


def describe(machine: Machine) -> str:
    return (machine.gpu or machine.processor) + (f" on {machine.host}" if machine.host else "")


def device_line(machine: Machine, settings: Settings) -> str:
    dtype = f"{settings.dtype}{' with TF32' if settings.tf32 else ''}"
    if settings.device == "cpu":
        threads = f"{settings.threads} thread{'s' * (settings.threads != 1)}"
        return f"CPU: {describe(machine)}, {machine.instruction_set}, {threads}, {dtype}"
    return f"GPU: {describe(machine)} ({settings.device}), driver {machine.driver or 'unknown'}, {dtype}"


def provenance(profile: Profile, *method: str) -> Notes:
    machine = profile.machine
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items() if version)
    return Notes(
        "Method", [*method, f"{profile.created}, {machine.system}; allocator: {machine.allocator}; {versions}."]
    )
