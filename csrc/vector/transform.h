// Two-dimensional transforms of real tiles, a few planes at a time. A plane is one vector of
// channels.
//
// Rows go first, two through one complex transform. That leaves complex columns and two real ones
// (frequencies 0 and width/2), which again share a transform. At an odd width one is real, and is
// paired with itself. A transformed plane is the real columns' distinct bins, then `height` bins
// for each other column.
#pragma once

#include "fft.h"
#include "pixels.h"

namespace bconv::BCONV_ISA {

// A view of the Fourier coefficients of several planes.
struct FourierPlanes {
  Complex* data;
  Index plane_stride, bin_stride;

  Complex* at(Index plane, Index bin) const {
    return data + plane * plane_stride + bin * bin_stride;
  }
  // Planes first, first + step, ...
  FourierPlanes planes(Index first, Index step = 1) const {
    return {at(first, 0), plane_stride * step, bin_stride};
  }
};

// Where `count` samples lie on a circular axis: at first, first + step, ...
struct Placement {
  Index first, count, step = 1;

  Index at(Index i, Index size) const {
    const Index position = first + i * step;
    return position < 0 ? position + size : position;
  }
};

// The same row of every plane. Its samples alternate with those of the row it is paired with.
struct Lines {
  Vec* data;
  Index width;
  Line operator()(Index plane, Index first_column = 0) const {
    return {data + 2 * (plane * width + first_column), 2};
  }
  Lines from(Index column) const { return {data + 2 * column, width}; }
};

constexpr Index real_columns_of(Index width) { return 2 - width % 2; }

constexpr Index bins_of(Index height, Index width) {
  return real_columns_of(width) * (height / 2 + 1) + (width - 1) / 2 * height;
}

// The forward and inverse transforms of one tile size, on one thread's scratch memory.
class Transform {
 public:
  static constexpr Index scratch_size(Index height, Index width, Index planes) {
    return planes * (width + ceil_div(width, 2) * (height + 1));
  }

  Transform(Index height, Index width, Index planes, Complex* scratch)
      : height(height),
        width(width),
        down_(codelets(height)),
        across_(codelets(width)),
        pairs_(scratch),
        spare_(scratch + planes * width),
        columns_(spare_),
        column_stride_(height + 1),
        plane_stride_(columns() * column_stride_) {}

  // Unused bins that `over` needs before each plane.
  static constexpr Index margin(Index height, Index width) {
    return max(0, ceil_div(width, 2) * height - bins_of(height, width));
  }

  // One that keeps its columns where their bins will be, and transforms them in place. Scratch
  // would leave the core's cache between one tile and the next. The bins must be contiguous.
  Transform over(const FourierPlanes& fourier) {
    cleared_planes_ = 0;
    Transform other = *this;
    other.columns_ = fourier.data + bins() - columns() * height;
    other.column_stride_ = height;
    other.plane_stride_ = fourier.plane_stride;
    return other;
  }

  const Index height, width;

  Index bins() const { return bins_of(height, width); }
  Index area() const { return height * width; }
  Index columns() const { return ceil_div(width, 2); }
  Index first_bin(Index column) const {
    return column ? bins() - (columns() - column) * height : 0;
  }

  // fill(i, lines) sets the samples of the i-th placed row, the same ones in each; all else is 0.
  template <class Fill>
  void forward_rows(Index planes, const Placement& rows, Fill&& fill) {
    std::memset(static_cast<void*>(pairs_), 0, planes * width * sizeof(Complex));
    for (Index i = 0; i < rows.count; i += 2) {
      const bool paired = i + 1 < rows.count;
      for (int part = 0; part <= paired; ++part) fill(i + part, lines(part));
      const Index first = rows.at(i, height), second = rows.at(i + 1, height);
      for (Index plane = 0; plane < planes; ++plane) {
        Complex* to = column_of(plane, 0);
        for (Index column = 0; in_place() && column < columns(); ++column) {
          prefetch(to + column * height + first + 2, 2 * sizeof(Complex));
        }
        across_.forward_real(pairs_ + plane * width, to + first,
                             paired ? to + second : spare_ + height, column_stride_);
      }
    }
    clear_other_rows(planes, rows);
  }

  void forward_column(Index plane, Index column, Complex* bins, Index stride) const {
    if (column) return down_.forward(column_of(plane, column), bins, stride);
    const Index reals = real_columns_of(width), half = ceil_div(height, 2) * stride;
    down_.forward_real(column_of(plane, 0), bins, bins + (reals - 1) * half, stride);
    for (Index i = 0; i < reals; ++i) {
      if (height % 2 == 0) bins[reals * half + i * stride] = {bins[i * half].im, Vec{}};
      bins[i * half].im = Vec{};
    }
  }

  // Spoils `bins`.
  void inverse_column(Index plane, Index column, Complex* bins, Index stride) {
    cleared_planes_ = 0;
    if (column) return down_.inverse(bins, stride, column_of(plane, column));
    const Index reals = real_columns_of(width), half = ceil_div(height, 2) * stride;
    for (Index i = 0; height % 2 == 0 && i < reals; ++i) {
      bins[i * half].im = bins[reals * half + i * stride].re;
    }
    down_.inverse_real(bins, bins + (reals - 1) * half, stride, column_of(plane, 0));
  }

  // Calls emit(i, lines) with the i-th placed row, times height·width.
  template <class Emit>
  void inverse_rows(Index planes, const Placement& rows, Emit&& emit) {
    for (Index i = 0; i < rows.count; i += 2) {
      const bool paired = i + 1 < rows.count;
      const Index first = rows.at(i, height), second = rows.at(i + paired, height);
      for (Index plane = 0; plane < planes; ++plane) {
        const Complex* from = column_of(plane, 0);
        across_.inverse_real(from + first, from + second, column_stride_, pairs_ + plane * width);
      }
      for (int part = 0; part <= paired; ++part) emit(i + part, lines(part));
    }
  }

  template <class Fill>
  void forward(Index planes, const Placement& rows, const FourierPlanes& fourier, Fill&& fill) {
    forward_rows(planes, rows, fill);
    each_column(planes, fourier, !in_place(), [&](Index plane, Index column, Complex* bins) {
      forward_column(plane, column, bins, fourier.bin_stride);
    });
  }

  // observe(plane, bins, count) is called on each column's bins first.
  template <class Observe>
  void inverse_columns(Index planes, const FourierPlanes& fourier, Observe&& observe) {
    each_column(planes, fourier, true, [&](Index plane, Index column, Complex* bins) {
      observe(plane, bins, first_bin(column + 1) - first_bin(column));
      inverse_column(plane, column, bins, fourier.bin_stride);
    });
  }

 private:
  bool in_place() const { return columns_ != spare_; }
  Lines lines(int part) const { return {&pairs_->re + part, width}; }

  Complex* column_of(Index plane, Index column) const {
    return columns_ + plane * plane_stride_ + column * column_stride_;
  }

  // In the order that follows the coefficients through memory.
  template <class Visit>
  void each_column(Index planes, const FourierPlanes& fourier, bool cold, Visit&& visit) const {
    const bool by_plane = fourier.bin_stride < fourier.plane_stride;
    for (Index outer = 0; outer < (by_plane ? planes : columns()); ++outer) {
      for (Index inner = 0; inner < (by_plane ? columns() : planes); ++inner) {
        const Index plane = by_plane ? outer : inner, column = by_plane ? inner : outer;
        // The last column asks for the next plane's first, or for nothing that matters.
        const Complex* next = fourier.at(plane, first_bin(column + 1));
        if (cold && by_plane) {
          prefetch(next, height * sizeof(Complex));
        } else if (cold && column + 1 < columns()) {
          for (Index i = 0; i < height; ++i)
            prefetch(next + i * fourier.bin_stride, sizeof(Complex));
        }
        visit(plane, column, fourier.at(plane, first_bin(column)));
      }
    }
  }

  // Filters fill the same few rows time after time, so the zeros around them are written once.
  void clear_other_rows(Index planes, const Placement& rows) {
    std::uint64_t filled = 0;
    for (Index i = 0; i < rows.count; ++i) filled |= std::uint64_t{1} << rows.at(i, height);
    if (filled == filled_rows_ && planes <= cleared_planes_) return;
    for (Index row = 0; row < height; ++row) {
      if (filled >> row & 1) continue;
      for (Index plane = 0; plane < planes; ++plane) {
        for (Index column = 0; column < columns(); ++column)
          column_of(plane, column)[row] = Complex{};
      }
    }
    filled_rows_ = filled;
    cleared_planes_ = planes;
  }

  const Codelets &down_, &across_;
  Complex* const pairs_;
  // The scratch's columns have one more row, which takes the partner of an unpaired row.
  Complex* const spare_;
  Complex* columns_;
  Index column_stride_, plane_stride_;
  std::uint64_t filled_rows_ = 0;
  Index cleared_planes_ = 0;
};

}  // namespace bconv::BCONV_ISA
