// A strided convolution is a sum of stride-1 convolutions on its input's phases.
//
// Phase p of an axis holds the positions p, p + stride, ... of a tile, and meets only the taps that
// lie at such positions. Each phase of the input is a plane of its own, so the output is
// transformed at its own, smaller size.
#pragma once

#include "transform.h"

namespace bconv::BCONV_ISA {

// One phase of the samples at positions start + i·spacing: i = first, first + stride, ...
// The spacing and the stride are coprime.
struct Phase {
  Phase(Index start, Index count, Index spacing, Index stride, Index phase) : stride(stride) {
    while (stride > 1 && (start + first * spacing) % stride != phase) ++first;
    placed = {(start + first * spacing) / stride, ceil_div(count - first, stride), spacing};
  }

  Index sample(Index i) const { return first + i * stride; }

  Index first = 0, stride;
  Placement placed;  // in the phase's own, shorter axis
};

// One row of one vector, from the same row of its phases.
inline Lines join(const Lines& phases, Index stride, Complex* to) {
  for (Index phase = 0; phase < stride; ++phase) {
    const Line line = phases(phase);
    for (Index j = 0; j < phases.width; ++j) to[j * stride + phase].re = line[j];
  }
  return {&to->re, phases.width * stride};
}

// The taps of a filter that meet one phase of the input. Every phase has some.
struct PhaseTaps {
  // Phases are numbered in reading order.
  template <class T>
  PhaseTaps(const Images<T>& bank, const Axis& down, const Axis& across, Index phase)
      : rows(0, bank.height, down.dilation, down.stride, phase / across.stride),
        columns(0, bank.width, across.dilation, across.stride, phase % across.stride) {}

  // Mirroring the taps conjugates their Fourier coefficients.
  PhaseTaps mirrored() const {
    PhaseTaps other = *this;
    for (Placement* each : {&other.rows.placed, &other.columns.placed}) {
      *each = {-each->first, each->count, -each->step};
    }
    return other;
  }

  template <class T>
  Images<T> of(Images<T> bank) const {
    bank.data = start_of(bank, {0, 0, rows.first, columns.first, 0});
    bank.height = rows.placed.count;
    bank.width = columns.placed.count;
    bank.row_stride *= rows.stride;
    bank.column_stride *= columns.stride;
    return bank;
  }

  Phase rows, columns;
};

}  // namespace bconv::BCONV_ISA
