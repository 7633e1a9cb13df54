"""d = c + a @ b.T in one CTA, in each form of the MMA and of the TMEM moves.

Every layout and descriptor here is built by CuTe DSL. c enters TMEM through the store under test and d
leaves through the load, with the MMA between them, so two mistakes in the moves cannot cancel.
"""

from dataclasses import dataclass

import cutlass
import torch
from cutlass import cute, memory, pipeline
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import blackwell_helpers

K, THREADS = 64, 128


@dataclass(frozen=True)
class Form:
    m: int = 128
    n: int = 128
    a: str = "K_SW128"  # a SmemLayoutAtomKind, or TMEM
    b: str = "K_SW128"
    store: str = "32x32b"
    load: str = "32x32b"
    dtype: str = "bfloat16"
    stage: int = 0  # of two accumulators

    def __str__(self):
        return "-".join(map(str, vars(self).values()))


SWIZZLES = [f"{major}_{swizzle}" for major in ("K", "MN") for swizzle in ("INTER", "SW32", "SW64", "SW128")]
HALF_SHAPES = ["16x64b", "16x128b", "16x256b", "16x32bx2"]
FORMS = [
    *(
        Form(a=a, b=b, dtype=("bfloat16", "float16")[i % 2])
        for i, (a, b) in enumerate(zip(SWIZZLES, SWIZZLES[::-1], strict=True))
    ),
    *(Form(store=shape, load=HALF_SHAPES[i - 1]) for i, shape in enumerate(HALF_SHAPES[:3])),
    *(
        Form(m=64, a=SWIZZLES[2 * i + 1], store=shape, load=HALF_SHAPES[i - 1], stage=i % 2)
        for i, shape in enumerate(HALF_SHAPES)
    ),
    Form(a="TMEM", b="MN_SW128", n=64, stage=1),
    Form(a="TMEM", m=64, n=64, store="16x256b", load="16x256b", dtype="float16"),
    Form(n=8),
    Form(n=256),
]


def _move(direction, shape, tensor, repeats=2):
    operation = getattr(tcgen05, f"{direction}{shape}Op")(tcgen05.Repetition(repeats))
    return tcgen05.make_tmem_copy(cute.make_copy_atom(operation, tensor.element_type), tensor)


def _shared(allocator, dtype, kind, shape):
    atom = tcgen05.make_smem_layout_atom(getattr(tcgen05.SmemLayoutAtomKind, kind), dtype)
    layout = tcgen05.tile_to_mma_shape(
        atom, cute.append(shape, 1), order=(1, 2, 3) if kind[0] == "K" else (2, 1, 3)
    )
    return allocator.allocate_tensor(dtype, layout.outer, byte_alignment=1024, swizzle=layout.inner)


def _to_tmem(source, tmem, shape, thread):
    tiled = _move("St", shape, tmem)
    mine = tiled.get_slice(thread)
    values = cute.make_rmem_tensor(mine.partition_S(source).shape, tmem.element_type)
    values.store(mine.partition_S(source).load())
    cute.copy(tiled, values, mine.partition_D(tmem))


@cute.jit
def _fill(shared, source, thread):
    for i in cutlass.range(thread, cute.size(source), THREADS):
        shared[i] = source[i]


class Gemm:
    def __init__(self, form):
        self.form = form

    @cute.jit
    def __call__(self, a: cute.Tensor, b: cute.Tensor, c: cute.Tensor, d: cute.Tensor):
        self.kernel(a, b, c, d).launch(grid=(1, 1, 1), block=(THREADS, 1, 1))

    @cute.kernel
    def kernel(self, a: cute.Tensor, b: cute.Tensor, c: cute.Tensor, d: cute.Tensor):
        form, dtype, thread = self.form, a.element_type, cute.arch.thread_idx()[0]
        in_tmem = form.a == "TMEM"
        mma = blackwell_helpers.make_trivial_tiled_mma(
            *(dtype, dtype, _major(form.a), _major(form.b), cutlass.Float32, tcgen05.CtaGroup.ONE),
            (form.m, form.n),
            tcgen05.OperandSource.TMEM if cutlass.const_expr(in_tmem) else tcgen05.OperandSource.SMEM,
        )
        parts, smem = mma.get_slice(0), memory.SmemAllocator()
        done = smem.allocate_array(cutlass.Int64, 1)
        tmem = memory.TmemAllocator(
            smem.allocate_array(cutlass.Int32, 1), barrier_for_retrieve=pipeline.NamedBarrier(1, THREADS)
        )
        if thread == 0:
            cute.arch.mbarrier_init(done, 1)
        tmem.allocate(512)
        tmem.wait_for_alloc()
        base = tmem.retrieve_ptr(cutlass.Float32)

        stages = mma.make_fragment_C(cute.append(mma.partition_shape_C((form.m, form.n)), 2))
        acc = cute.make_tensor(base, stages.layout)[None, None, None, form.stage]
        _to_tmem(parts.partition_C(c), acc, form.store, thread)
        a_shape = mma.partition_shape_A((form.m, K))
        if cutlass.const_expr(in_tmem):
            a_fragment = mma.make_fragment_A(cute.append(a_shape, 1))
            a_fragment = cute.make_tensor(cute.recast_ptr(base + 384, dtype=dtype), a_fragment.layout)
            _to_tmem(parts.partition_A(a), a_fragment[None, None, None, 0], form.store, thread)
        else:
            a_shared = _shared(smem, dtype, form.a, a_shape)
            _fill(a_shared, parts.partition_A(a), thread)
            a_fragment = mma.make_fragment_A(a_shared)
        b_shared = _shared(smem, dtype, form.b, mma.partition_shape_B((form.n, K)))
        _fill(b_shared, parts.partition_B(b), thread)
        b_fragment = mma.make_fragment_B(b_shared)
        cute.arch.fence_view_async_tmem_store()
        cute.arch.fence_view_async_shared()
        cute.arch.sync_threads()

        mma.set(tcgen05.Field.ACCUMULATE, True)
        if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0:
            for k in cutlass.range_constexpr(K // 16):
                cute.gemm(mma, acc, a_fragment[None, None, k, 0], b_fragment[None, None, k, 0], acc)
            with cute.arch.elect_one():
                tcgen05.commit(done)
        cute.arch.mbarrier_wait(done, 0)

        tiled = _move("Ld", form.load, acc)
        mine = tiled.get_slice(thread)
        target = mine.partition_D(parts.partition_C(d))
        values = cute.make_rmem_tensor(target.shape, cutlass.Float32)
        cute.copy(tiled, mine.partition_S(acc), values)
        cute.arch.fence_view_async_tmem_load()
        target.store(values.load())
        tmem.relinquish_alloc_permit()
        cute.arch.sync_threads()
        tmem.free(base)


def _major(kind):
    return OperandMajorMode.MN if kind.startswith("MN") else OperandMajorMode.K


def operands(form, device="cuda"):
    """Small integers, so that the right answer is exact."""
    shapes = ((form.m, K), (form.n, K), (form.m, form.n), (form.m, form.n))
    dtypes = (getattr(torch, form.dtype),) * 2 + (torch.float32,) * 2
    return [
        torch.randint(-9, 10, shape, device=device, dtype=dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


def views(tensors, **options):
    return [cute.runtime.from_dlpack(x, assumed_align=16, **options) for x in tensors]
