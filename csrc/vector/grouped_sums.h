// The one loop behind a grouped convolution's output and both of its gradients:
//
//   result[plane][point] = start[plane] + Σ_term source[point + term] · factor[plane][term],
//
// lane by lane. Points and terms are lists of offsets, so it serves any filter, stride or dilation.
#pragma once

#include "lookahead.h"

namespace bconv::BCONV_ISA::grouped {

// In bytes. `other` leads into the factors for a term, and into the results for a point.
struct Offset {
  Index source, other;
};

inline Offset offset_of(Index source, Index other) {
  return {source * Index(sizeof(Vec)), other * Index(sizeof(Vec))};
}

struct List {
  const Offset* data;
  Index count;
};

struct Products {
  List points, terms;
  const Vec *source, *factors;
  Vec* results;
  Index planes, factor_stride, result_stride;
  const Vec* starts = nullptr;  // a factor's stride apart
  bool accumulates = false;     // onto the results
};

void sum_products(const Products& products, Lookahead& lookahead);

}  // namespace bconv::BCONV_ISA::grouped
