"""What failed, as a code with data. Code decides by these, and only people read their sentences."""

import re
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

OUTPUT_NAMES = {
    "out": "the output",
    "lse": "the LSE",
    "max_logits": "max_logits",
    "dq": "dQ",
    "dk": "dK",
    "dv": "dV",
    "dsinks": "the sinks' gradient",
}
OF_EACH_ROW = ("lse", "max_logits")  # the float32 outputs with one value for each query and head
_PARTICULARS = re.compile(r"0x[0-9a-f]+|\d+(\.\d+)?(e[-+]?\d+)?|\b(b?float|bf|fp)\d+(_e\dm\d\w*)?|half", re.I)


class Code(StrEnum):
    """Stored results hold these names: add one, and never change one."""

    # The form of an output
    WRONG_RETURN = auto()
    NO_MAX_LOGITS = auto()
    NOT_A_TENSOR = auto()
    WRONG_SHAPE = auto()
    WRONG_DTYPE = auto()
    WRONG_DEVICE = auto()
    NOT_FINITE = auto()
    EMPTY_ROW_NOT_ZERO = auto()
    NAN_LOST = auto()
    # Its numbers
    BEYOND_BOUND = auto()
    BIASED = auto()
    NOISY = auto()
    # The contract
    INPUT_CHANGED = auto()
    GUARD_WRITTEN = auto()
    OVERRUN = auto()
    UNWRITTEN = auto()
    NONDETERMINISTIC = auto()
    REPEAT_MALFORMED = auto()
    LSE_VARIANCE = auto()
    BATCH_VARIANCE = auto()
    NOT_REFUSED = auto()
    PROTOCOL = auto()
    # A call that gave no output
    EXCEPTION = auto()
    CONTEXT_LOST = auto()
    KILLED = auto()
    EXITED = auto()
    PIPE_CLOSED = auto()
    HUNG = auto()
    COMPILE_TIMEOUT = auto()
    SOURCE_CHANGED = auto()
    TOO_BIG = auto()


_SENTENCES = {
    Code.WRONG_RETURN: "it returned a {type} of {count} values, and should return `out` or `(out, lse)`",
    Code.NO_MAX_LOGITS: "it declares max_logits=True, so it should return `(out, lse, max_logits)`",
    Code.NOT_A_TENSOR: "{name} is {got}, not a tensor",
    Code.WRONG_SHAPE: "{name} has shape {got}, and should have {expected}",
    Code.WRONG_DTYPE: "{name} has dtype {got}, and should have {expected}",
    Code.WRONG_DEVICE: "{name} has device {got}, and should have {expected}",
    Code.NOT_FINITE: "NaN or infinity in {part}: {count}",
    Code.EMPTY_ROW_NOT_ZERO: "rows that see no key must be exactly 0, and are not: {count}",
    Code.NAN_LOST: (
        "the NaN in {input} at {index} is lost: the output has numbers, such as {got:.3g}, where it must be "
        "NaN: {where}"
    ),
    Code.BEYOND_BOUND: (
        "{elements} beyond rounding: {count}; at {index} got {got:.6g}, expected {expected:.6g}{times}"
    ),
    Code.BIASED: "{name} is biased {direction} zero, by {ratio:.3g} times what unbiased rounding allows",
    Code.NOISY: "the RMS error of {name} is {ratio:.3g} times what rounding P allows",
    Code.INPUT_CHANGED: "the kernel changed its input {tensor}",
    Code.GUARD_WRITTEN: "the kernel wrote outside its tensors, into the guard band or padding of {tensor}",
    Code.OVERRUN: "the kernel wrote past the end of {name}",
    Code.UNWRITTEN: "{name} was left unwritten, or made from unwritten memory: {where}",
    Code.NONDETERMINISTIC: (
        "{name} changed between {calls} identical calls{loaded}: {where}, by up to {gap:.3g}; this is a race "
        "or leftover state, unless the kernel should declare {remedy}"
    ),
    Code.REPEAT_MALFORMED: "a repeat of the call returned tensors of another form",
    Code.LSE_VARIANCE: "{name} has other bits {call}: {where}, by up to {gap:.3g}",
    Code.BATCH_VARIANCE: "{name} has other bits {call}: {where}, by up to {gap:.3g}",
    Code.NOT_REFUSED: "shapes that do not fit together were not refused: {shapes}",
    Code.PROTOCOL: "{message}",
    Code.EXCEPTION: "{type}{message}{place}",
    Code.CONTEXT_LOST: "the CUDA context was lost: {type}{message}{place}",
    Code.KILLED: "the worker was killed by {signal}{hint}",
    Code.EXITED: "the worker exited with status {status}",
    Code.PIPE_CLOSED: "the worker closed its pipe",
    Code.HUNG: "no answer after {seconds:g} s ({flag}){place}",
    Code.COMPILE_TIMEOUT: "still compiling after {seconds:g} s ({flag}){place}",
    Code.SOURCE_CHANGED: "the source {file} changed during the run. Start a new run.",
    Code.TOO_BIG: "checking it needs about {needed:,.0f} GiB, and {device} has {available:.0f}{each}",
}
# Parts of a sentence that may be absent, with what leads into each.
_OPTIONAL = {
    Code.BEYOND_BOUND: {"times": ", {:.3g} times the bound"},
    Code.NONDETERMINISTIC: {"loaded": ", but only under load from another stream, in the last {}"},
    Code.EXCEPTION: {"message": ": {}", "place": " ({})"},
    Code.CONTEXT_LOST: {"message": ": {}", "place": " ({})"},
    Code.KILLED: {"hint": ", {}"},
    Code.HUNG: {"place": ", in {}"},
    Code.COMPILE_TIMEOUT: {"place": ", in {}"},
    Code.TOO_BIG: {"each": " for each of {} workers"},
}


@dataclass(frozen=True)
class Failure:
    code: str  # a `Code`, or the name of one from a later release
    tensor: str = ""  # "out", "lse", a gradient such as "dq", or an input such as "k"
    data: dict[str, Any] = field(default_factory=dict)
    during: str = ""  # which call it was, unless the case's own, as words that lead into the sentence

    @property
    def gist(self) -> str:
        """What it shares with the same failure on another case, where only sizes and dtypes differ."""
        # An exception's text is the user's, and all that tells one from another.
        message = str(self.data.get("message", "")).partition("\n")[0][:300]
        message = str(self.data.get("hazard", message))
        kind = [self.data.get(key) for key in ("invariance", "type", "signal", "status")]
        words = (self.code, *kind, re.sub(r"#([, ]+#)+", "#", _PARTICULARS.sub("#", message)))
        return " ".join(str(word) for word in words if word not in (None, ""))

    def __str__(self) -> str:
        code = Code(self.code)
        optional = {
            key: words.format(self.data[key]) if self.data.get(key) else ""
            for key, words in _OPTIONAL.get(code, {}).items()
        }
        name = OUTPUT_NAMES.get(self.tensor)
        return self.during + _SENTENCES[code].format(**self.data | optional, tensor=self.tensor, name=name)
