// `bound_row` for a block whose products come from torch.
#include "bounds.cuh"

LARGE_KERNEL bound(Block b, const Weighed *weighed, Products products, Results results) {
  bound_row(b, weighed[blockIdx.x], products, own_head(b), own_row(b), results);
}
