// One-dimensional discrete Fourier transforms of fixed sizes: Z[k] = Σ z[n]·exp(−2πi·nk/N).
//
// Each lane holds its own signal, so a transform is scalar code on vectors and has no shuffles.
#pragma once

#include "simd.h"

namespace bconv::BCONV_ISA {

// The transforms of one size. The inverses are not divided by N. A real signal's transform is
// stored as its first ⌈N/2⌉ bins. The imaginary part of bin 0 holds bin N/2, which is real; at an
// odd N it repeats bin 0, and the inverse ignores it.
struct Codelets {
  void (*forward)(const Complex* signal, Complex* bins, Index stride);
  void (*inverse)(const Complex* bins, Index stride, Complex* signal);
  // Two real signals at once, held in the real and imaginary parts of `pair`.
  void (*forward_real)(const Complex* pair, Complex* first, Complex* second, Index stride);
  void (*inverse_real)(const Complex* first, const Complex* second, Index stride, Complex* pair);
};

// `size` is one of kTransformSizes.
const Codelets& codelets(Index size);

}  // namespace bconv::BCONV_ISA
