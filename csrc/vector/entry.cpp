#include "entry.h"

#include "simd.h"

#define BCONV_QUOTE(name) #name
#define BCONV_NAME(macro) BCONV_QUOTE(macro)

namespace bconv::BCONV_ISA {

const Kernels kKernels{BCONV_NAME(BCONV_ISA),
                       kLanes,
                       conv_forward,
                       conv_backward,
                       direct_forward,
                       direct_backward,
                       grouped_forward,
                       grouped_backward,
                       pool_forward,
                       pool_backward,
                       stem_forward,
                       stem_backward,
                       matmul};

}  // namespace bconv::BCONV_ISA
