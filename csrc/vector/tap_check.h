// Finds the filters' gradients that the transforms' noise could spoil, and computes them again by
// their definition: grad_W[o][i][tap] = Σ_pixel g[pixel][o]·x[pixel + tap][i].
//
// A filter is inexact if its taps are small beside the noise, as when a spike meets only zeros.
// A tap that is only near zero is left as it is once a term shows that it need not be zero.
#pragma once

#include "noise.h"
#include "pixels.h"
#include "tiles.h"

namespace bconv::BCONV_ISA {

// The largest size in a few rows, which read(tile, plane, to) gives and counts; or 1. Energies
// that add up over a pass take it as their unit, so that tiny and huge values stay in range.
template <class Read>
float typical_size(const Tiling& tiling, Index planes, Read&& read) {
  constexpr Index kSamples = 4;
  Vec most{};
  for (Index i = 0; i < kSamples * planes; ++i) {
    Staging row;
    const Index tiles = tiling.images * tiling.per_image();
    const Index length =
        read(tiling[tiles * (2 * (i / planes) + 1) / (2 * kSamples)], i % planes, row);
    for (Index j = 0; j < length; ++j) most = magnitude(row[j]) > most ? magnitude(row[j]) : most;
  }
  const float size = largest(most);
  return size > 0x1p-126f && size < kInfinity ? size : 1;
}

// What the checks need to know of a pass.
struct TapGeometry {
  TapGeometry(const Tiling& tiling, Index tiles, Index area)
      : rows(tiling.rows.taps_in_use()),
        columns(tiling.columns.taps_in_use()),
        // Equal tiles round alike, so their errors can add up in full.
        zero_limit(2 * kRounding * __builtin_sqrtf(float(tiles))),
        sum_limit(kRounding / kTolerance / __builtin_sqrtf(float(area)) *
                  float(__builtin_popcountll(rows) * __builtin_popcountll(columns))) {}

  // The other taps meet only padding.
  bool in_use(Index row, Index column) const { return rows >> row & columns >> column & 1; }

  static constexpr float kTolerance = 2e-5f;
  const std::uint64_t rows, columns;
  const float zero_limit, sum_limit;
};

// The smallest tap and the sum of the taps' magnitudes, for one filter in each lane.
class TapCheck {
 public:
  // Returns the tap, which is exactly zero if it is not in use.
  BCONV_INLINE Vec add(const TapGeometry& geometry, Index row, Index column, Vec tap) {
    if (!geometry.in_use(row, column)) return Vec{};
    const Vec size = magnitude(tap);
    least_ = size < least_ ? size : least_;
    sum_ += size;
    return tap;
  }

  // Other taps of the same filters.
  void merge(const TapCheck& other) {
    least_ = other.least_ < least_ ? other.least_ : least_;
    sum_ += other.sum_;
  }

  // `terms` is sqrt(Σ_tiles ‖g‖²‖x‖²).
  IntVec inexact(const TapGeometry& geometry, Vec terms) const {
    return !((sum_ >= geometry.sum_limit * terms) & (sum_ < kInfinity));
  }
  bool is_suspect(const TapGeometry& geometry, Vec terms) const {
    return any(inexact(geometry, terms) | (least_ < geometry.zero_limit * terms));
  }

 private:
  Vec least_ = Vec{} + kInfinity, sum_{};
};

// Recomputes the suspect taps of the filters between one plane of g and one vector of inputs.
class TapRepair {
 public:
  // In vectors. As `_repair_bytes` in bconv/ops/cpu/spectral.py.
  static constexpr Index scratch_size(Index taps, Index area) {
    return area + kLanes * taps * Index(sizeof(Tap) / sizeof(Vec));
  }

  TapRepair(const TapGeometry& geometry, const Images<float>& bank, Index output_vector,
            Index input_vector, Index area, Vec* scratch)
      : geometry_(geometry),
        bank_(bank),
        first_output_(output_vector * kLanes),
        input_vector_(input_vector),
        x_(scratch),
        taps_(reinterpret_cast<Tap*>(scratch + area)),
        end_(taps_) {}

  // Lists the suspect taps of one output.
  void add(int lane, Vec terms) {
    TapCheck check;
    each_tap(lane,
             [&](Index row, Index column, Vec tap) { check.add(geometry_, row, column, tap); });
    const bool inexact = any(check.inexact(geometry_, terms));
    finite_ &= !any(!(terms < kInfinity));
    each_tap(lane, [&](Index row, Index column, Vec tap) {
      const unsigned near_zero = lane_bits(magnitude(tap) < geometry_.zero_limit * terms);
      if (!geometry_.in_use(row, column) || !(inexact || near_zero)) return;
      *end_++ = Tap{Doubles{},         std::uint16_t(near_zero), std::uint8_t(lane),
                    std::uint8_t(row), std::uint8_t(column),     inexact};
    });
  }

  // read_grad(tile, row, to) and read_input(tile, row, to) give one row, and tiles come in order.
  template <class ReadGrad, class ReadInput>
  void run(const Tiling& tiling, Index first_tile, Index end_tile, ReadGrad&& read_grad,
           ReadInput&& read_input) {
    for (Index number = first_tile; number < end_tile && taps_ != end_; ++number) {
      add_tile(tiling, tiling[number], read_grad, read_input);
      Tap* remaining = taps_;
      for (const Tap* tap = taps_; tap != end_; ++tap) {
        const Vec value = tap->value();
        if (!any(value == value)) {
          write(*tap);  // no term can change it now
        } else if (tap->inexact || (tap->near_zero & lane_bits(value == 0))) {
          *remaining++ = *tap;
        }
      }
      end_ = remaining;
    }
    for (const Tap* tap = taps_; tap != end_; ++tap) write(*tap);
    finish_streams();
  }

 private:
  using Doubles = double __attribute__((vector_size(8 * kLanes), aligned(sizeof(Vec))));

  struct Tap {
    Doubles sum;
    std::uint16_t near_zero;
    std::uint8_t lane, row, column;
    bool inexact;

    Vec value() const { return __builtin_convertvector(sum, Vec); }
  };

  void write(const Tap& tap) const {
    const Run place{first_output_ + tap.lane, input_vector_, tap.row, tap.column, 1};
    write_pixels(bank_, place, [&](Index) { return tap.value(); });
  }

  template <class Visit>
  void each_tap(int lane, Visit&& visit) const {
    for (Index row = 0; row < bank_.height; ++row) {
      read_pixels(read_only(bank_), {first_output_ + lane, input_vector_, row, 0, bank_.width},
                  [&](Index column, Vec tap) { visit(row, column, tap); });
    }
  }

  template <class ReadGrad, class ReadInput>
  void add_tile(const Tiling& tiling, const Tile& tile, ReadGrad& read_grad,
                ReadInput& read_input) {
    const Reach rows = tiling.rows.reach(tile.rows), columns = tiling.columns.reach(tile.columns);
    const Index width = tile.columns.inputs;
    // The outputs at which each column of taps meets an input.
    Index firsts[kLargestTransform] = {}, counts[kLargestTransform] = {};
    for (Index column = 0; column < columns.taps; ++column) {
      for (Index j = tile.columns.outputs - 1; j >= 0; --j) {
        if (columns.source(j, column) >= 0) firsts[column] = j, ++counts[column];
      }
    }
    std::uint64_t rows_read = 0;
    for (Index i = 0; i < tile.rows.outputs; ++i) {
      Staging g;
      read_grad(tile, i, g);
      IntVec nonzero{};
      for (Index j = 0; j < tile.columns.outputs; ++j) nonzero |= g[j] != 0;
      // A zero times an infinite input is not zero.
      const unsigned live = finite_ ? lane_bits(nonzero) : ~0u;
      for (Tap* tap = taps_; tap != end_ && live && width; ++tap) {
        const Index source_row = rows.source(i, tap->row);
        if (!(live >> tap->lane & 1) || source_row < 0) continue;
        Vec* const x = x_ + source_row * width;
        if (!(rows_read >> source_row & 1)) read_input(tile, source_row, x);
        rows_read |= std::uint64_t{1} << source_row;
        const Index first = firsts[tap->column], count = counts[tap->column];
        const float* factors = reinterpret_cast<const float*>(g + first) + tap->lane;
        const Vec* inputs = x + (count ? columns.source(first, tap->column) : 0);
        Vec sums[2] = {};
        for (Index j = 0; j + 1 < count; j += 2) {
          sums[0] += factors[j * kLanes] * inputs[j * columns.stride];
          sums[1] += factors[(j + 1) * kLanes] * inputs[(j + 1) * columns.stride];
        }
        if (count % 2)
          sums[0] += factors[(count - 1) * kLanes] * inputs[(count - 1) * columns.stride];
        tap->sum += __builtin_convertvector(sums[0] + sums[1], Doubles);
      }
    }
  }

  const TapGeometry& geometry_;
  const Images<float> bank_;
  const Index first_output_, input_vector_;
  Vec* const x_;
  Tap* const taps_;
  Tap* end_;
  bool finite_ = true;
};

}  // namespace bconv::BCONV_ISA
