"""Emulated kernels in CUDA graphs. The kernel has no loop and waits on no mbarrier, so it always ends."""

import argparse
import sys
from pathlib import Path

import cutlass
import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass import cute, memory

from difftest import implementation
from difftest.adapter.function import Implementation
from difftest.cli import exec as exec_command
from difftest.toolchain import session

pytestmark = pytest.mark.hopper


@cute.kernel
def count(state: cute.Tensor):
    """Add 1 to state[1], and leak the TMEM if state[0] is set."""
    slot = memory.SmemAllocator().allocate_array(cutlass.Int32, 1)
    cute.arch.alloc_tmem(32, slot)
    cute.arch.sync_threads()
    tmem = cute.arch.retrieve_tmem_ptr(cutlass.Float32, 16, slot)
    if state[0] == 0:
        cute.arch.dealloc_tmem(tmem, 32)
    if cute.arch.thread_idx()[0] == 0:
        state[1] = state[1] + 1


@cute.jit
def launch(state: cute.Tensor, stream: CUstream):
    count(state).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


def capture():
    """A graph of one launch, and its state. A launch before the capture loads the kernel."""
    state = torch.zeros(2, dtype=torch.int32, device="cuda")
    view, graph = cute.runtime.from_dlpack(state), torch.cuda.CUDAGraph()
    kernel = cute.compile(launch, view, CUstream(0))
    kernel(view, CUstream(torch.cuda.current_stream().cuda_stream))
    with torch.cuda.graph(graph):
        kernel(view, CUstream(torch.cuda.current_stream().cuda_stream))
    graph.kernel = kernel  # The graph must not outlive it.
    return graph, state


def emulated(seed=0):
    impl = Implementation(implementation(arch="sm_100a")(lambda q, k, v: q))
    impl.probe("cuda", seed)
    return impl


@pytest.fixture(scope="module")
def captured():
    with emulated().running():
        return capture()


@pytest.fixture
def graph(captured):
    graph, graph.state = captured
    graph.state.zero_()
    return graph


def test_a_call_that_only_replays_counts_and_has_its_own_seed(graph):
    with emulated(seed=7).running():
        graph.replay()
    assert graph.state.tolist() == [0, 1]
    assert session._device_state()._seed == 7


@pytest.mark.parametrize(
    "replay",
    [lambda graph: graph.replay(), lambda graph: torch._C._CUDAGraph.replay(graph)],
    ids=["torch", "unseen"],
)
def test_a_fault_in_a_replay_fails_that_call_and_no_other(graph, replay):
    graph.state[0] = 1
    with (impl := emulated()).running(expects_a_kernel=False):
        replay(graph)
    assert [hazard.name for hazard in impl.take_hazards()] == ["LEAK"]
    graph.state[0] = 0
    with impl.running():
        graph.replay()
    assert not impl.take_hazards()
    assert graph.state.tolist() == [0, 2]


def test_a_fault_from_outside_any_call_is_not_blamed_on_the_next(graph):
    graph.state[0] = 1
    graph.replay()
    graph.state[0] = 0
    with (impl := emulated()).running():
        graph.replay()
    assert (graph.state.tolist(), impl.take_hazards()) == ([0, 2], [])


@pytest.mark.parametrize("leak", [0, 1])
def test_exec_fails_on_a_fault_in_a_replay(project, monkeypatch, leak):
    for name in ("argv", "path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr("difftest.impls.flash_attention_4.choose_blackwell_kernel", lambda device: None)
    script = Path("script.py")
    script.write_text(
        f"from {__name__} import capture\ngraph, state = capture()\nstate[0] = {leak}\ngraph.replay()\n"
        "assert state[1] == 2"
    )
    options = argparse.Namespace(
        script=script, arguments=[], delay_seed=None, emulate=False, strict_hazards=False
    )
    assert exec_command.execute(options) == leak
