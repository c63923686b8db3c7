"""Notes what a call of the CPU kernels allocates and launches, and then repeats only that.

A layer's data pushes the interpreter out of the caches, so the Python around a kernel runs some ten times slower than
in a tight loop. Kernel code must pass each new tensor through `fresh`, and write to it only with launches. A call that
involves any other tensor, such as a copy that torch made, is not replayed.
"""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

CPU = torch.device("cpu")
Operands = Sequence[Tensor | None]
_NONE = 0  # the slot of an absent tensor


class _Step(NamedTuple):
    allocated: list[tuple[int, tuple[int, ...], tuple[int, ...]]]  # slot, shape and strides
    launch: Callable[..., None]
    arguments: list[int]
    freed: list[int]


class _Recording:
    """Tensors are numbered by slot: None, the operands, and then the fresh ones."""

    def __init__(self, operands: Operands) -> None:
        self.steps, self.waiting = list[_Step](), list[Any]()
        # Weak references, so that recording takes no more memory, and a reused id is noticed.
        self.seen = {id(t): (slot, weakref.ref(t)) for slot, t in enumerate(operands, 1) if t is not None}
        self.slots = 1 + len(operands)
        # If two operands are one tensor, it is unknown which of them a launch means.
        self.is_whole = len(self.seen) == sum(tensor is not None for tensor in operands)

    def slot_of(self, tensor: Tensor | None) -> int:
        slot, known = self.seen.get(id(tensor), (_NONE, lambda: None))
        self.is_whole &= known() is tensor
        return slot

    def allocate(self, tensor: Tensor) -> None:
        self.seen[id(tensor)] = self.slots, weakref.ref(tensor)
        self.waiting.append((self.slots, tuple(tensor.shape), tensor.stride()))
        self.slots += 1

    def launch(self, launch: Callable[..., None], tensors: Operands) -> None:
        self.steps.append(_Step(self.waiting, launch, [*map(self.slot_of, tensors)], []))
        self.waiting = []

    def finish(self, results: Operands) -> None:
        self.results = [*map(self.slot_of, results)]
        if self.waiting:
            self.launch(lambda: None, ())
        last_use = {slot: step for step in self.steps for slot in step.arguments}
        for slot in last_use.keys() - self.results:
            last_use[slot].freed.append(slot)
        self.seen.clear()  # torch refuses to swap a tensor that has a weak reference


_recording = ContextVar[_Recording | None]("recording", default=None)


def fresh(tensor: Tensor) -> Tensor:
    """Declare an uninitialised float32 tensor."""
    if recording := _recording.get():
        recording.allocate(tensor)
    return tensor


def note_launch(launch: Callable[..., None], tensors: Operands) -> None:
    if recording := _recording.get():
        recording.launch(launch, tensors)


class Replay:
    """For a function that returns a tensor or a sequence of them. Every call must have operands of the same form."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._is_single = function, False
        self._recorded: _Recording | None = None

    def __call__(self, *operands: Tensor | None) -> Any:
        if (recorded := self._recorded) is None:
            return self._record(operands)
        if not recorded.is_whole:
            return self._function(*operands)
        slots = [None, *operands] + [None] * (recorded.slots - 1 - len(operands))
        for allocated, launch, arguments, freed in recorded.steps:
            for slot, shape, strides in allocated:
                slots[slot] = torch.empty_strided(shape, strides, dtype=torch.float32, device=CPU)
            launch(*[slots[slot] for slot in arguments])
            for slot in freed:
                slots[slot] = None
        return slots[recorded.results[0]] if self._is_single else tuple([slots[slot] for slot in recorded.results])

    def _record(self, operands: Operands) -> Any:
        recording = _Recording(operands)
        token = _recording.set(recording)
        try:
            result = self._function(*operands)
        finally:
            _recording.reset(token)
        self._is_single = isinstance(result, Tensor)
        recording.finish([result] if self._is_single else result)
        self._recorded = recording
        return result
