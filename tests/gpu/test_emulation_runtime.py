"""Single instructions, built by NVRTC and emulated, against torch, the driver, or Hopper's own TMA."""

import ctypes

import pytest
import torch
from cuda.bindings import driver
from from_nvrtc import launch, ptx_of

from difftest.toolchain.session import Session

pytestmark = pytest.mark.hopper


def emulate(body, *tensors, **options):
    """`body` has the tensors as `unsigned* a, b, c`, and its thread as `i`. Returns the hazards."""
    parameters = ", ".join(f"unsigned* {name}" for name in "abc"[: len(tensors)])
    source = f"""extern "C" __global__ __launch_bounds__(128) void kernel({parameters}) {{
        __shared__ alignas(1024) unsigned char shared[8192];
        unsigned i = blockIdx.x * blockDim.x + threadIdx.x, base = __cvta_generic_to_shared(shared);
        {body}
    }}"""
    with (session := Session("emulated", "sm_100a")).active():
        launch(ptx_of(source, "-lineinfo"), *tensors, **options)
    assert (session.fault, session.launches, session.native) == (None, 1, [])
    return session.hazards


def words(*shape):
    return torch.zeros(*shape, dtype=torch.int32, device="cuda")


def converted(instruction, source, constraints):
    """The instruction on each of 256 words, whose low part is its operand."""
    out, types = words(256), {"h": "unsigned short", "r": "unsigned"}
    to, of = constraints
    body = f'{types[to]} d; asm("{instruction};" : "={to}"(d) : "{of}"(({types[of]})a[i])); b[i] = d;'
    assert not emulate(body, source, out, grid=8)
    return out


def test_scales_widen_and_narrow_as_torch_does():
    codes = torch.arange(256, dtype=torch.int32, device="cuda")
    wide = converted("cvt.rn.bf16x2.ue8m0x2 %0, %1", codes << 8 | 127, "rh")
    right = codes.byte().cpu().view(torch.float8_e8m0fnu).float()
    halves = wide.view(torch.bfloat16).view(-1, 2).float().cpu()
    torch.testing.assert_close(
        halves, torch.stack([torch.ones(256), right], 1), rtol=0, atol=0, equal_nan=True
    )
    assert torch.equal(converted("cvt.rp.satfinite.ue8m0x2.bf16x2 %0, %1", wide, "hr"), codes << 8 | 127)


def test_fp4_survives_widening_and_narrowing():
    codes = torch.arange(256, dtype=torch.int32, device="cuda")
    wide = converted(
        "{.reg .b8 t; cvt.u8.u32 t, %1; cvt.rn.f16x2.e2m1x2 %0, t;} add.u32 %0, %0, 0", codes, "rr"
    )
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda")
    values = torch.cat([values, -values]).half()
    assert torch.equal(
        wide.view(torch.float16).view(-1, 2), torch.stack([values[codes % 16], values[codes // 16]], 1)
    )
    narrow = (
        "{.reg .b8 t; .reg .b16 l, h; .reg .f32 x, y; mov.b32 {l, h}, %1; cvt.f32.f16 x, h; cvt.f32.f16 y, l;"
    )
    narrow += " cvt.rn.satfinite.e2m1x2.f32 t, x, y; cvt.u32.u8 %0, t;} add.u32 %0, %0, 0"
    assert torch.equal(converted(narrow, wide, "rr"), codes)


def test_mixed_precision_and_256_bit_accesses():
    x, out = torch.randn(32, 8, device="cuda"), torch.empty(32, 8, device="cuda")
    registers = "{v0, v1, v2, v3, v4, v5, v6, v7}"
    body = f"""asm volatile("{{.reg .b32 v<8>; .reg .b16 l, h;"
        "ld.global.nc.L1::no_allocate.L2::evict_first.L2::256B.v8.b32 {registers}, [%0];"
        "mov.b32 {{l, h}}, v0; fma.rn.f32.bf16 v1, h, h, v1; sub.f32.bf16 v2, h, v2;"
        "st.global.v8.b32 [%1], {registers};}}" :: "l"(a + 8 * i), "l"(b + 8 * i));"""
    assert not emulate(body, x, out)
    upper = x.view(torch.bfloat16)[:, 1].float()
    x[:, 1], x[:, 2] = upper * upper + x[:, 1], upper - x[:, 2]
    assert torch.equal(out, x)


def test_matrices_of_bytes_are_loaded_and_stored_as_cutlass_describes():
    matrix, out = torch.arange(256, device="cuda").byte(), words(128)
    body = """for (int j = i; j < 64; j += 32) ((unsigned*)shared)[j] = a[j];
        __syncwarp(); unsigned x, y;
        asm volatile("ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {%0, %1}, [%2];"
                     : "=r"(x), "=r"(y) : "r"(base + i % 16 * 16) : "memory");
        b[2 * i] = x, b[2 * i + 1] = y;
        unsigned even = __byte_perm(x, y, 0x5410), odd = __byte_perm(x, y, 0x7632);
        asm volatile("stmatrix.sync.aligned.m16n8.x2.trans.shared.b8 [%0], {%1, %2};"
                     :: "r"(base + 256 + i % 16 * 16), "r"(even), "r"(odd) : "memory");
        __syncwarp();
        for (int j = i; j < 64; j += 32) b[64 + j] = ((unsigned*)shared)[64 + j];"""
    assert not emulate(body, matrix, out)
    loaded, stored = out.view(torch.uint8).view(2, 256)
    assert torch.equal(loaded.view(8, 4, 2, 4), matrix.view(4, 4, 2, 8).permute(3, 0, 2, 1))
    assert torch.equal(stored.view(2, 4, 2, 16), matrix.view(4, 2, 2, 16).transpose(0, 1))


def tensor_map(x, box, swizzle, dtype):
    """The driver's encoding, on the GPU. The last axis of `x` is the map's first."""
    wide, narrow = (
        lambda values, kind=kind: [kind(v) for v in values] for kind in (driver.cuuint64_t, driver.cuuint32_t)
    )
    status, encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype}"),
        *(x.dim(), x.data_ptr(), wide(x.shape[::-1]), wide([s * x.itemsize for s in x.stride()[-2::-1]])),
        *(
            narrow(box),
            narrow([1] * x.dim()),
            driver.CUtensorMapInterleave(0),
            driver.CUtensorMapSwizzle(swizzle),
        ),
        *(driver.CUtensorMapL2promotion(2), driver.CUtensorMapFloatOOBfill(0)),
    )
    assert not status, status
    return torch.frombuffer(bytearray(ctypes.string_at(encoded.getPtr(), 128)), dtype=torch.uint8).cuda()


def load(encoded, form, coordinates, size):
    out = words(size // 4)
    body = f"""unsigned barrier = base + 8184;
        asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
            "mbarrier.arrive.expect_tx.shared.b64 _, [%0], {size};"
            "cp.async.bulk.tensor.{form}.mbarrier::complete_tx::bytes [%1], [%2, {{{coordinates}}}], [%0];"
            "{{.reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra W;}}"
            :: "r"(barrier), "r"(base), "l"(a) : "memory");
        for (int j = 0; j < {size // 4}; j++) b[j] = ((unsigned*)shared)[j];"""
    assert not emulate(body, encoded, out, threads=1)
    return out


@pytest.mark.parametrize(
    ("dtype", "name", "swizzle"),
    [
        (torch.uint8, "UINT8", 1),
        (torch.bfloat16, "BFLOAT16", 3),
        (torch.float16, "FLOAT16", 2),
        (torch.float32, "FLOAT32", 3),
        (torch.int32, "INT32", 2),
        (torch.int64, "INT64", 0),
    ],
)
def test_a_box_loaded_in_software_equals_that_of_hoppers_tma(dtype, name, swizzle):
    width = (16 << swizzle if swizzle else 48) // dtype.itemsize
    x = torch.randint(1, 100, (2, 3, 4, 9, 256), device="cuda").to(dtype)[..., : 2 * width - 1]
    encoded, start = tensor_map(x, [width, 8, 2, 1, 2], swizzle, name), f"{width}, 3, -1, 2, 0"
    size = width * dtype.itemsize * 32
    native, software = (
        load(encoded, f"5d.shared::cluster.global{group}", start, size) for group in ("", ".cta_group::2")
    )
    assert native.any()
    assert torch.equal(software, native)


def test_gather4_takes_rows_of_448_bytes_and_zeros_those_outside():
    x = torch.randint(1, 2**60, (50, 72), device="cuda")
    encoded = tensor_map(x[:, :56], [56, 1], 0, "INT64")
    rows = load(encoded, "2d.shared::cta.global.tile::gather4", "0, 7, -1, 49, 50", 4 * 448).view(torch.int64)
    assert torch.equal(
        rows.view(4, 56), x[[7, 0, 49, 0], :56] * torch.tensor([[1], [0], [1], [0]], device="cuda")
    )


def test_shared_memory_starts_as_nan():
    out = words(32)
    body = """asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(a[i]) : "r"(base + 8192 - 4 - 256 * i));"""
    assert not emulate(body, out)
    assert out.view(torch.float8_e4m3fn).float().isnan().all()


def test_an_address_that_assumes_column_0_is_named_with_its_line():
    body = """asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 32;" :: "r"(base));
        asm volatile("tcgen05.st.sync.aligned.32x32b.x1.b32 [%0], {%0};" :: "r"(a[0]));
        asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;"
                     :: "r"(*(volatile unsigned*)shared));"""
    (hazard,) = emulate(body, words(1))
    assert (hazard.name, hazard.source) == ("ASSUMED_BASE", "kernel.cu:5")
