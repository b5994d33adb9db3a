// The kernels of one instruction set.
#pragma once

#include "../api.h"

namespace bconv::BCONV_ISA {

void conv_forward(const ConvForward&);
void conv_backward(const ConvBackward&);
void direct_forward(const ConvForward& args);
void direct_backward(const ConvBackward& args);
void grouped_forward(const GroupedForward&);
void grouped_backward(const GroupedBackward&);
void pool_forward(const PoolForward&);
void pool_backward(const PoolBackward&);
void stem_forward(const StemForward&);
void stem_backward(const StemBackward&);
void matmul(const Matmul&);

extern const Kernels kKernels;

}  // namespace bconv::BCONV_ISA
