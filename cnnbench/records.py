"""The profile: the one versioned JSON format for everything that is measured.

It holds raw samples and resolved settings; ratios and verdicts are derived on reading. None means "not
measured". A field added later needs a default, and a changed meaning needs a new version and a migration.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

FORMAT = "cnnbench-profile"
VERSION = 1
USERS_CLAIM = "your claim"  # the source of a Claim that no paper made

Pair = tuple[int, int]
Pass = Literal["forward", "train"]
Status = Literal["ok", "skipped", "failed"]


@dataclass(frozen=True)
class Conv:
    """The standard convolution that a filter replaces, and comb's own options."""

    cin: int
    cout: int
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair | Literal["same"] = "same"
    dilation: Pair = (1, 1)
    groups: int = 1
    bias: bool = True
    interleave: bool = True
    phase: int = 0
    uniform: str = "paper"


@dataclass(frozen=True)
class Workload:
    conv: Conv
    batch: int
    size: Pair  # of the input
    next_k: int  # the following layer's kernel, which Mamalet and Garcia's formulas need
    input_grad: bool = True  # a network's first layer has none


@dataclass(frozen=True)
class Mode:
    """How CUDA work is timed. Ratios are taken only within one mode."""

    launch: Literal["eager", "graph"] = "eager"
    l2: Literal["warm", "flushed"] = "warm"


@dataclass(frozen=True)
class Settings:
    device: str
    dtype: str
    threads: int
    tf32: bool
    seconds: float  # the limit on one comparison's sampling; a layer's training pass gets three times this
    seed: int = 0
    energy: bool = False
    precision: float = 0.005  # sampling stops once the interval is within this share of the speed-up


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int
    memory_bytes: int
    system: str
    instruction_set: str
    allocator: str
    versions: dict[str, str | None]
    gpu: str | None = None
    gpu_memory_bytes: int | None = None
    gpu_uuid: str | None = None
    driver: str | None = None
    host: str | None = None  # named only on a cluster


@dataclass(frozen=True)
class Peaks:
    """What the device achieved on friendly work, with the same settings."""

    flops_per_s: float
    bytes_per_s: float
    call_s: float  # the smallest possible convolution: what a launch costs

    def __post_init__(self) -> None:
        if not (1 <= self.flops_per_s < 1e40 and 1 <= self.bytes_per_s < 1e40 and 0 < self.call_s < 1e40):
            raise ValueError("peaks must be positive and finite")


@dataclass(frozen=True)
class Telemetry:
    sm_mhz: int | None
    memory_mhz: int | None
    power_w: float | None
    power_limit_w: float | None
    temperature_c: int | None
    other_processes: int | None


@dataclass(frozen=True)
class Round:
    """What one process added to a race."""

    blocks: int
    placement: float | None  # what handing data between its threads cost, relative to keeping it


@dataclass(frozen=True)
class Race:
    """Seconds per call, in blocks of pairs. `baseline[i][j]` and `candidate[i][j]` ran back to back."""

    baseline: list[list[float]]
    candidate: list[list[float]]
    calls_per_sample: Pair
    settled: bool
    other_load: float | None = None  # the share of this process's cores that others used meanwhile
    throttled_pairs: int = 0
    throttled_kept: bool = False  # too few were left without them
    rounds: list[Round] = field(default_factory=list)  # in the order of the blocks; several only in a sweep

    def __post_init__(self) -> None:
        sizes = [len(block) for block in self.baseline]
        if len(sizes) < 2 or 0 in sizes or sizes != [len(block) for block in self.candidate]:
            raise ValueError("a race needs at least two blocks of paired samples")
        if not all(1e-12 < time < 1e7 for block in self.baseline + self.candidate for time in block):
            raise ValueError("times must be positive, and in seconds")
        if not self.rounds:  # an earlier profile's
            self.rounds.append(Round(len(sizes), None))
        counts = [each.blocks for each in self.rounds]
        if min(counts) < 1 or sum(counts) != len(sizes):
            raise ValueError("the rounds must add up to the blocks")


@dataclass(frozen=True)
class KernelTime:
    """Per call of the layer."""

    name: str
    launches: float
    seconds: float


@dataclass(frozen=True)
class Side:
    """The filter, or its baseline, in one pass. Counts are for the whole batch."""

    name: str
    impl: str
    layout: str
    params: int
    macs: int
    traffic_bytes: int  # the least that must move to or from memory
    executed_macs: int  # in convolutions and matrix products
    fvcore_macs: int | None
    uncounted: list[str]  # operators that ran and that no count covers
    first_call_s: float  # with any compilation and autotuning
    kernels: list[KernelTime] | None
    peak_bytes: int | None
    energy_j: float | None = None


@dataclass(frozen=True)
class Claim:
    """A paper's formula, evaluated for a workload."""

    speedup: float
    formula: str
    source: str


@dataclass(frozen=True)
class Measurement:
    baseline: Side
    candidate: Side
    race: Race
    peaks: Peaks
    error: float | None  # against the float64 reference, relative to the largest value; a user's module has none
    telemetry: Telemetry | None = None


@dataclass(frozen=True)
class LayerResult:
    filter: str
    impl: str  # as asked for; the measurement names what `auto` chose
    pass_name: Pass
    workload: Workload
    settings: Settings
    mode: Mode
    status: Status
    reason: str | None = None
    claim: Claim | None = None
    measurement: Measurement | None = None
    name: str | None = None  # of a sweep's shape
    machine: Machine | None = None  # where it may differ from the profile's


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str


@dataclass(frozen=True)
class Network:
    """A model by name or source. `depth` and `width` are the stack's; `interleave` and `norm` are comb's."""

    model: str
    filter: str = "standard"
    depth: int | None = None
    width: int | None = None
    multiplier: float = 1.0
    interleave: bool = True
    norm: str = "pre"
    plan: tuple[tuple[str, str], ...] = ()  # layers and their filters, where `filter` is "plan"
    weights: str | None = None  # a file to start from

    @property
    def is_converted(self) -> bool:
        """Whether the filter goes in through `convert`, and not through the built-in models' blocks."""
        return ":" in self.model or bool(self.plan or self.weights)

    @property
    def label(self) -> str:
        name = re.sub(r"[^\w.-]", "_", self.model.rpartition(":")[2])
        parts = [name if self.depth is None else f"d{self.depth}w{self.width}", self.filter]
        options = {"uninterleaved": not self.interleave, "post": self.norm == "post"}
        options[f"x{self.multiplier:g}"] = self.multiplier != 1
        return "-".join(parts + [name for name, applies in options.items() if applies])

    @property
    def baseline(self) -> "Network":
        """What its speed is compared with. For a standard network that is the one of full width."""
        multiplier = 1.0 if self.filter == "standard" else self.multiplier
        return Network(self.model, "standard", self.depth, self.width, multiplier, weights=self.weights)


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch: int
    lr: float
    schedule: str  # step, cosine or constant
    momentum: float = 0.9
    nesterov: bool = False
    weight_decay: float = 0.0
    warmup: float = 0.0  # the share of the run over which the rate rises from zero
    label_smoothing: float = 0.0
    crop: int = 0  # pixels of zero padding for a random crop
    flip: bool = False
    amp: bool = False  # bfloat16 autocast
    graph: bool = False  # CUDA graph capture


@dataclass(frozen=True)
class Data:
    name: str
    train: int
    test: int
    classes: int
    shape: tuple[int, int, int]  # as the network takes it
    complete: bool
    note: str | None
    fingerprint: str


@dataclass(frozen=True)
class Epoch:
    lr: float  # at its first step
    loss: float  # the mean over its steps
    test_error: float  # percent
    seconds: float  # of training steps, without evaluation or saving
    other_load: float | None = None


@dataclass(frozen=True)
class Run:
    seed: int
    history: list[Epoch]
    train_error: float | None  # percent, after the last epoch and without augmentation
    failure: str | None = None
    host: str | None = None  # named only on a cluster


@dataclass(frozen=True)
class Fusion:
    """A trained network against its exactly fused form, in inference."""

    batch: int
    images: int
    same_predictions: int
    largest_difference: float  # in a logit
    race: Race


@dataclass(frozen=True)
class Training:
    network: Network
    recipe: Recipe
    data: Data
    settings: Settings
    impl: str
    params: int
    macs: int  # one image, forward
    baseline_macs: int
    peak_bytes: int | None  # of one step, beyond weights, momentum and data
    race: Race | None  # whole steps against the baseline network's; None for the baseline itself
    runs: list[Run]
    fusion: Fusion | None = None
    machine: Machine | None = None  # that measured its speed, where it may differ from the profile's


@dataclass(frozen=True)
class Whole:
    """A whole model in one pass."""

    layout: str
    params: int
    macs: int
    executed_macs: int
    fvcore_macs: int | None
    uncounted: list[str]
    peak_bytes: int | None


@dataclass(frozen=True)
class Total:
    filter: str  # or "plan"
    pass_name: Pass
    replaced: dict[str, str]  # layers and their filters
    whole: Whole
    race: Race  # against the original model


@dataclass(frozen=True)
class ModelLayer:
    """A convolution at one input size. Its MACs are for all its calls."""

    name: str
    filter: str
    pass_name: Pass
    calls: int
    macs: int
    baseline_macs: int
    result: int | None  # an index into the study's results, which layers of one shape share
    reason: str | None  # why it is left alone


@dataclass(frozen=True)
class Study:
    source: str
    input: tuple[int, ...]
    settings: Settings
    baselines: dict[Pass, Whole]
    totals: list[Total]
    layers: list[ModelLayer]
    results: list[LayerResult]
    plan: dict[str, str]
    notes: list[str]

    def __post_init__(self) -> None:
        if any(layer.result is not None and layer.result >= len(self.results) for layer in self.layers):
            raise ValueError("a layer refers to a result that is not there")

    def result_of(self, layer: ModelLayer) -> LayerResult | None:
        return None if layer.result is None else self.results[layer.result]


@dataclass(frozen=True)
class Profile:
    kind: str  # the command that made it
    created: str  # ISO 8601, UTC
    machine: Machine
    layers: list[LayerResult] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    trainings: list[Training] = field(default_factory=list)
    experiment: str | None = None
    study: Study | None = None
    axes: list[str] = field(default_factory=list)  # the options that a sweep varied
