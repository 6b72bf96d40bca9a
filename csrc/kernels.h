// The one template of all kernels. Each isa_*.cpp includes it in a namespace that defines:
//   Vec, kLanes, kRegisters     the vector type, its floats, and how many registers hold one
//   load_first, store_first     the first n lanes alone; the others load as zero
//   sum_each                    the horizontal sums of four vectors, as one 4-float vector

#include "blocks.h"
#include "tiles.h"

#include "dot.h"
#include "ridge.h"
#include "sweep.h"

constexpr Kernels kKernels = {sweep, dot, finish, ridge_solve, ridge_scores};
