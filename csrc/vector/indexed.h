// The one product of the direct convolution:
//   out[row][column] += Σ_term a[row][term]·b[term][column].
//
// a is broadcast one number at a time, and each column is a vector. Rows and terms are found
// through tables of offsets, so a patch of an image needs no copy, and swapping the tables gives
// the products of the backward pass. With pairs of bfloat16, each term stands for two.
#pragma once

#include "simd.h"

namespace bconv::BCONV_ISA {

// The most columns of one product. With six rows, they fill three quarters of the registers.
constexpr int kStripVectors = kRegisters / 8;
// Terms summed in a register before they join the total: b stays in L1, and short sums round less.
constexpr Index kTermsAtOnce = 128;

// Two tables of offsets, in floats. For rows, `other` leads into out; for terms, into b.
struct Offsets {
  const Index *into_a, *other;
  Index count;
};

// Where the result's columns lie: column j is at offsets[j]. b's columns follow each other.
struct Columns {
  const Index* offsets;
  Index count;
};

void add_products(Factors factors, const float* a, const float* b, float* out, Offsets rows,
                  Offsets terms, Columns columns, bool accumulate);

}  // namespace bconv::BCONV_ISA
