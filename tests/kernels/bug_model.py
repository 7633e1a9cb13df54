"""How a public bug is modelled: the right kernel, with the real one's support and one fault."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from difftest.impls import eager

import difftest

PAGES = "page_table seqlens_k"
VARLEN = "cu_seqlens_q cu_seqlens_k"
EXP_OVERFLOWS = 88.73  # The log of the largest float32.
_OFF = dict.fromkeys(list(inspect.signature(eager.fp32).parameters)[3:])


@dataclass(frozen=True)
class Bug:
    """A public report and its model. If no case can express the bug, the last three are None."""

    report: str
    fault: str
    case: str | None = None
    kernel: Callable | None = None
    right: Callable | None = None


class Call(SimpleNamespace):
    """One call's q, k, v and keywords, and its right `result`. A keyword that the kernel lacks is None."""

    def right(self, **changed):
        """Return the right output and LSE, after replacing some arguments."""
        given = vars(self) | changed
        return eager.fp32(given["q"], given["k"], given["v"], **{name: given[name] for name in _OFF})

    def edited(self, edit):
        """Return the right output after `edit`, and the right LSE."""
        out, lse = self.result
        return edit(out), lse

    def nan_in(self, rows):
        """Return the right result with NaN in some rows, which also stands for memory left unwritten."""
        rows = torch.as_tensor(rows, device=self.q.device)
        return self.edited(lambda out: out.masked_fill(rows[..., None], torch.nan))

    def garbled(self):
        """Return wrong values, for a report that gives the trigger but not what is computed."""
        return self.edited(lambda out: out.roll(1, -1))

    def arange(self, size):
        return torch.arange(size, device=self.q.device)


def modelled(bugs, report, case, *, takes, when=None, lse=True, **declared):
    """Make a kernel of a fault, and record it in `bugs`.

    The fault gets a `Call`, and returns the wrong output and LSE, or None if the call does not trigger it.
    Its docstring is the record's sentence. `takes` names the kernel's keywords besides `scale`, `when` says
    whether it supports a case, and `declared` goes to `difftest.implementation`.
    """
    parameters = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in "qkv"]
    parameters += [inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY) for x in ["scale", *takes.split()]]

    def supports(case):
        return eager.fits(case) if when is None or when(case) else "the real kernel has no such path"

    def kernel(name, fault):
        def attention(q, k, v, **keywords):
            call = Call(q=q, k=k, v=v, **_OFF | keywords)
            call.result = call.right()  # First, so that every model refuses the same shapes.
            result = fault(call) or call.result
            return result if lse else result[0]

        attention.__signature__ = inspect.Signature(parameters)
        return difftest.implementation(name=name, supports=supports, **declared)(attention)

    def record(fault):
        name = fault.__name__
        wrong, right = kernel(name, fault), kernel(f"{name}_fixed", lambda call: None)
        bugs[name] = Bug(report, " ".join(fault.__doc__.split()), case, wrong, right)
        return wrong

    return record


def by_name(bugs):
    """Return each model as NAME and its control as NAME_fixed, for `--impl`."""
    models = {name: bug for name, bug in bugs.items() if bug.case}
    return {name: bug.kernel for name, bug in models.items()} | {
        f"{name}_fixed": bug.right for name, bug in models.items()
    }


def same_dims(case):
    return case.head_dim == case.head_dim_v


def paged_decode(case, queries=1):
    """Whether a case is paged decode of at most that many tokens, which are causal if there are several."""
    return bool(case.page_size) and case.seqlen_q <= queries and (case.causal or case.seqlen_q == 1)


def mla(case):
    return case.v_in_k and (case.head_dim, case.head_dim_v) == (576, 512)
