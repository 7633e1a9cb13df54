"""What the values of `spare`, `mask_layout`, `far` and `kv_format` mean for the tensors."""

# What the unused cache slots of K and of V hold.
SPARES = {
    "junk": ("junk", "junk"),
    "zeros": ("zeros", "zeros"),
    "nan": ("nan", "nan"),
    "nan_k": ("nan", "zeros"),
    "nan_v": ("zeros", "nan"),
}
# The axes of (B, Hq, Sq, Sk) along which a mask is broadcast, with a stride of 0.
MASK_LAYOUTS: dict[str, tuple[int, ...]] = {
    "dense": (),
    "shared": (0, 1),
    "per_batch": (1,),
    "per_head": (0,),
    "per_key": (1, 2),
    "padded": (),
    "transposed": (),
}
FAR_AXES = ("batch", "heads", "rows")
# Each quantised cache format, and what its head dims are multiples of. "own" is the kernel's.
KV_FORMATS = {"fp8_token": 16, "fp8_head": 16, "mxfp8": 32, "nvfp4": 16, "v32": 64, "v4": 64, "own": 1}
SCALED_ACROSS_SEQUENCES = ("fp8_head", "nvfp4", "own")
