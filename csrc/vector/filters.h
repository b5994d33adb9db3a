// Filters to Fourier coefficients and back. A filter bank is handled as images: one of its two
// channel axes runs along the lanes, and the other numbers the images.
#pragma once

#include "noise.h"
#include "phases.h"

namespace bconv::BCONV_ISA {

template <class T>
Images<T> with_outputs_along_lanes(Images<T> weight) {
  std::swap(weight.count, weight.channels);
  std::swap(weight.image_stride, weight.channel_stride);
  return weight;
}

// Vectors [first_vector, first_vector + vectors) of one image of a filter bank.
struct FilterSlice {
  Index image, first_vector, vectors;
};

// A buffer of rows of taps. A bank's rows are short, so where they follow each other in memory,
// several are moved as one run.
class TapRows {
 public:
  template <class T>
  TapRows(const Images<T>& bank, const FilterSlice& slice)
      : slice_(slice),
        height_(bank.height),
        width_(bank.width),
        together_(bank.row_stride == bank.width * bank.column_stride ? kLongest / bank.width : 1) {}

  // Rows come in order. True if this one starts a run.
  bool starts_run(Index row) {
    if (row < end_) return false;
    first_ = row;
    end_ = min(row + together_, height_);
    return true;
  }
  bool ends_run(Index row) const { return row + 1 == end_; }

  Run run(Index v) const {
    return {slice_.image, slice_.first_vector + v, first_, 0, (end_ - first_) * width_};
  }
  Vec* taps(Index v) { return taps_[v]; }
  Vec* taps(Index v, Index row) { return taps_[v] + (row - first_) * width_; }

 private:
  static constexpr Index kLongest = 64;
  const FilterSlice& slice_;
  const Index height_, width_, together_;
  Index first_ = 0, end_ = 0;
  Vec taps_[kGroupVectors][kLongest];
};

// The bin after the last gets the filters' energies.
inline void transform_filters(Transform& transform, const Images<const float>& whole,
                              const FilterSlice& slice, const PhaseTaps& phase, float scale,
                              const FourierPlanes& fourier) {
  const Images<const float> bank = phase.of(whole);
  const Placement rows = phase.rows.placed, columns = phase.columns.placed;
  const Index width = transform.width;
  TapRows staged(bank, slice);
  Norm norms[kGroupVectors];
  transform.forward(slice.vectors, rows, fourier, [&](Index row, const Lines& lines) {
    const bool fresh = staged.starts_run(row);
    for (Index v = 0; v < slice.vectors; ++v) {
      if (fresh) gather_pixels(bank, staged.run(v), staged.taps(v));
      const Line line = lines(v);
      const Vec* taps = staged.taps(v, row);
      Norm norm = norms[v];
      for (Index tap = 0; tap < columns.count; ++tap) {
        norm.add(taps[tap]);
        line[columns.at(tap, width)] = scale * taps[tap];
      }
      norms[v] = norm;
    }
  });
  for (Index v = 0; v < slice.vectors; ++v) {
    *fourier.at(v, transform.bins()) = {energy(norms[v].value()), Vec{}};
  }
}

// Stores finish(v, row, column, tap) for each tap.
template <class Finish>
void recover_filters(Transform& transform, const Images<float>& whole, const FilterSlice& slice,
                     const PhaseTaps& phase, float scale, const FourierPlanes& fourier,
                     bool accumulate, Finish&& finish) {
  const Images<float> bank = phase.of(whole);
  const Placement rows = phase.rows.placed, columns = phase.columns.placed;
  const Index width = transform.width;
  TapRows staged(bank, slice);
  transform.inverse_columns(slice.vectors, fourier, [](Index, const Complex*, Index) {});
  transform.inverse_rows(slice.vectors, rows, [&](Index row, const Lines& lines) {
    const bool fresh = staged.starts_run(row);
    for (Index v = 0; v < slice.vectors; ++v) {
      if (fresh && accumulate) gather_pixels(read_only(bank), staged.run(v), staged.taps(v));
      const Line line = lines(v);
      Vec* taps = staged.taps(v, row);
      for (Index tap = 0; tap < columns.count; ++tap) {
        const Vec earlier = accumulate ? taps[tap] : Vec{};
        taps[tap] = finish(v, phase.rows.sample(row), phase.columns.sample(tap),
                           scale * line[columns.at(tap, width)] + earlier);
      }
      if (staged.ends_run(row)) scatter_pixels(bank, staged.run(v), staged.taps(v));
    }
  });
}

}  // namespace bconv::BCONV_ISA
