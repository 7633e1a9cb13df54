"""contract.py's calls and checks, queued on the device. What a failure's message needs is kept."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..adapter.call import Call, Outputs
from ..inputs.guarded import copy_bits
from ..oracle.checks import as_bits
from ..oracle.fused.launch import Kernels, grid
from ..oracle.fused.structures import DTYPES
from ..oracle.locate import locate
from ..results.failures import Code, Failure
from ..transfer import Later, Reads
from .contract import CallResult, release, stray_writes, varied, wrong_form
from .interference import interference_for
from .monitor import Monitor
from .poison import Allocations, poison_bits, unwritten
from .timeline import Timeline

Key = tuple[int, Code, str]  # a breach of the contract: in which call, what, and of which tensor


class _Flags:
    """Whether each breach happened. The device sets them, and the host reads them all at the end."""

    def __init__(self, kernels: Kernels, reads: Reads, device: torch.device, most: int) -> None:
        self._kernels, self._reads = kernels, reads
        self._words = torch.zeros(most, dtype=torch.int32, device=device)
        self._read_words, self._places = reads.later(self._words), list[Key]()
        self._others: dict[Key, Later] = {}

    def _next(self, key: Key) -> int:
        self._places.append(key)
        return self._words.data_ptr() + 4 * (len(self._places) - 1)

    def if_different(self, key: Key, a: Tensor, b: Tensor) -> None:
        if a.numel():
            self._kernels("differs", *grid(a.nbytes // 4 + 1), a, b, a.nbytes, self._next(key))

    def if_unwritten(self, key: Key, x: Tensor) -> None:
        if x.numel():
            operand = x, DTYPES[x.dtype], x.numel(), poison_bits(x.dtype)
            self._kernels("holds", *grid(x.numel()), *operand, self._next(key))

    def if_any(self, key: Key, flags: Tensor) -> None:
        self._others[key] = self._reads.later(flags)

    def read(self) -> set[Key]:
        found = {key for key, word in zip(self._places, self._read_words(), strict=False) if word}
        return found | {key for key, later in self._others.items() if later().any()}


class QueuedCalls:
    """One call, and perhaps a repeat. `outputs` has the first's, and a repeat's if they may vary."""

    def __init__(self, call: Call, monitor: Monitor, timeline: Timeline, reads: Reads, repeats: int) -> None:
        self._call, self._monitor, self._timeline, self._called = call, monitor, timeline, CallResult()
        self.copies: list[Outputs] = []  # of each call's results
        self.outputs: list[Outputs] = []
        self._repeat_error: Exception | None = None
        device = call.arguments[0].device
        interference, self._called.undisturbed = interference_for(call)
        dirty = interference.dirty_shared_memory if interference else lambda: None
        self._allocations = Allocations(device, after_fill=dirty)
        timeline.start()
        dirty()
        with timeline.call(monitor), self._allocations.poisoned():
            returned = call()
        self._called.form = wrong_form(returned, call)
        if self._called.form:
            return
        self._flags = flags = _Flags(timeline.kernels, reads, device, 2 * (len(call.buffers) + len(returned)))
        for name in returned:
            flags.if_any((1, Code.OVERRUN, name), self._allocations.overrun(returned[name]))
        self.outputs.append(first := self._keep(returned))
        for name, x in first.items():
            flags.if_unwritten((1, Code.UNWRITTEN, name), x)
        del returned
        if repeats > 1:
            dirty()
            self._repeat(first)

    def _keep(self, returned: dict[str, Any]) -> Outputs:
        self.copies.append({name: copy_bits(x.new_empty(x.shape), x) for name, x in returned.items()})
        release(returned, self._call)
        for name, buffer in self._call.buffers.items():
            self._flags.if_different((len(self.copies), Code.INPUT_CHANGED, name), *buffer.copies)
        return self.copies[-1]

    def _repeat(self, first: Outputs) -> None:
        try:
            with self._timeline.call(self._monitor):
                returned = self._call()
        except Exception as error:  # It counts only if the first call kept the contract.
            self._repeat_error = error
            return
        if list(returned) != list(first) or wrong_form(returned, self._call):
            self._flags.if_any((2, Code.REPEAT_MALFORMED, ""), first["out"].new_ones((), dtype=torch.bool))
            return
        second, may_vary = self._keep(returned), self._call.declared.may_vary
        for name in [name for name in first if not may_vary(name)]:
            self._flags.if_different((2, Code.NONDETERMINISTIC, name), first[name], second[name])
        if any(map(may_vary, first)):
            self.outputs.append({name: second[name] if may_vary(name) else x for name, x in first.items()})

    def finish(self) -> CallResult:
        """Wait for the GPU. The caller chooses the result's `outputs`."""
        called = self._called
        if called.form:
            called.violations += stray_writes(self._call, {}, self._allocations)
            self._monitor.enter("judge")
            return called
        flagged = self._flags.read()
        self._monitor.enter("judge")
        called.violations += self._violations({key[1:] for key in flagged if key[0] == 1})
        if called.violations:
            del self.outputs[1:]
        elif self._repeat_error:
            self._monitor.enter("kernel")
            raise self._repeat_error
        else:
            called.violations += self._violations({key[1:] for key in flagged if key[0] == 2})
        return called

    def _violations(self, flagged: set[tuple[Code, str]]) -> Iterator[Failure]:
        if (Code.REPEAT_MALFORMED, "") in flagged:
            yield Failure(Code.REPEAT_MALFORMED)
        for name, buffer in self._call.buffers.items():
            if (Code.INPUT_CHANGED, name) in flagged:
                yield buffer.damage() or Failure(Code.INPUT_CHANGED, name)  # The repeat may have undone it.
                break
        for name, x in self.copies[0].items():
            if (Code.UNWRITTEN, name) in flagged:
                yield Failure(Code.UNWRITTEN, name, {"where": locate(unwritten(x))})
            if (Code.OVERRUN, name) in flagged:
                yield Failure(Code.OVERRUN, name)
            if (Code.NONDETERMINISTIC, name) in flagged:
                again = self.copies[1][name]
                yield varied(name, as_bits(again) != as_bits(x), (again.float() - x).abs(), 2)
