// The one template of all kernels. Each isa_*.cpp includes it in a namespace that defines:
//   Vec, kLanes, kRegisters     the vector type, its floats, and how many registers hold one
//   broadcast                   a float in every lane
//   load_first, store_first     the first n lanes alone; the others load as zero
//   sum_each                    the horizontal sums of four vectors, as one 4-float vector
// and these two if it takes kKernels<true>, which multiplies bfloat16 input as it is:

Vec add_pairs(Vec sum, Vec a, Vec b);
Vec to_pairs(Vec first, Vec second);

// GCC builds a lambda for the baseline whatever the target, so vector code here has none.
#include "blocks.h"
#include "pairs.h"
#include "tiles.h"

#include "attention.h"
#include "dot.h"
#include "ridge.h"

#include "eigh.h"
#include "layers.h"
#include "matmul.h"
#include "mixes.h"
#include "stacks.h"
#include "sweep.h"

template <bool BFloat>
constexpr Kernels kKernels = {sweep<BFloat>, dot<BFloat>, finish,      ridge_solve,
                              ridge_scores,  attend,      stack_grams, stack_update,
                              eigh,          mixes,       matmul,      rowwise};
