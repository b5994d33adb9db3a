// The one loop behind a grouped convolution's output and both of its gradients:
//
//   result[plane][point] = start[plane] + Σ_term source[point + term] · factor[plane][term],
//
// lane by lane. Points and terms are grids of offsets, so it serves any filter, stride or dilation.
// It takes runs of rows of both at once: point r and term k of such runs meet source r + k, so a
// vector that is loaded once serves several terms.
#pragma once

#include "lookahead.h"

namespace bconv::BCONV_ISA::grouped {

// A pair of offsets, in floats. `other` leads into the factors for a term, and into the results for
// a point.
struct Offset {
  Index source, other;
};

// Points or terms: one row of offsets, repeated down `height` rows.
struct Grid {
  const Offset* columns;
  Index width, height;
  Offset down;    // to the next row
  Index spacing;  // of the rows in a run; times down.source, it is the same for points and terms
};

// The arguments of the formula above.
struct Products {
  Grid points, terms;
  const float *source, *factors;
  float* results;
  Index planes, factor_stride, result_stride;
  const float* starts = nullptr;  // a factor's stride apart
  bool accumulates = false;       // onto the results
};

void sum_products(const Products& products, Lookahead& lookahead);

}  // namespace bconv::BCONV_ISA::grouped
