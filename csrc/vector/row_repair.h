// Computes again, by the convolution's definition, the pixels that a RowCheck doubts.
//
// Blank source pixels are skipped, so a blank window costs little and gives exactly zero. A value
// that is only near zero is left as it is once a term shows that it need not be zero, unless it
// goes through a gate. Filters are packed a plane of sources at a time, when first needed.
#pragma once

#include "arena.h"
#include "product.h"
#include "row_check.h"
#include "tiles.h"

namespace bconv::BCONV_ISA {

// What a tile's results are sums of.
template <class Read, class Filter>
struct Sources {
  Reach rows, columns;
  Planes planes;
  Read read;      // (plane, row, first column, length, to), in the tile's own numbering
  Filter filter;  // (plane, lane, branch) → a bank with the results along its lanes, and its image
};

template <class Read, class Filter>
Sources(Reach, Reach, Planes, Read, Filter) -> Sources<Read, Filter>;

class RowRepair {
 public:
  // In vectors. As `_repair_bytes` in bconv/ops/cpu/spectral.py.
  static constexpr Index scratch_size(Index taps) { return max(kCacheVectors, 2 * kLanes * taps); }

  explicit RowRepair(Vec* scratch) : packed_(scratch) {
    for (Index& tag : tags_) tag = -1;
  }

  // `lines` is row `row` of the tile, from vector `first_vector` on, before any bias.
  template <class G, int Branches, class From>
  BCONV_INLINE void mend(const RowCheck& check, const From& from, Index first_vector, Index row,
                         const Lines& lines) {
    const auto found = check.find<G, Branches>(lines, from.columns.results());
    if (!found.inexact && !found.any_near_zero) return;
    for (Index v = 0; v < check.vectors; ++v) {
      repair<Branches>(check, from, first_vector, v, row, lines, found.inexact);
    }
  }

 private:
  static constexpr Index kCacheVectors = (1 << 20) / sizeof(Vec), kMostPacked = 64;

  template <class Visit>
  static BCONV_INLINE void each(Pixels pixels, Visit&& visit) {
    for (; pixels; pixels &= pixels - 1) visit(Index(__builtin_ctzll(pixels)));
  }

  template <int Branches, class From>
  __attribute__((noinline)) void repair(const RowCheck& check, const From& from, Index first_vector,
                                        Index v, Index row, const Lines& lines, Pixels inexact) {
    const auto unproven = [&](Index j, const Vec* sums) {
      IntVec lanes{};
      for (Index plane = v * Branches; plane < (v + 1) * Branches; ++plane) {
        lanes |= check.near_zero(plane, lines(plane)[j]) & (*sums++ == 0);
      }
      return any(lanes);
    };
    Vec sums[kLargestTransform][Branches];
    Pixels windows[kLargestTransform], pending = 0, needed = 0;
    for (Index j = 0; j < from.columns.results(); ++j) {
      for (Vec& sum : sums[j]) sum = Vec{};
      if (!(inexact >> j & 1) && !unproven(j, sums[j])) continue;
      pending |= Pixels{1} << j;
      needed |= windows[j] = from.columns.sources(j);
    }
    if (check.gated) inexact = pending;

    for (Index plane = 0; plane < from.planes.count && pending && needed; ++plane) {
      for (Index tap_row = 0; tap_row < from.rows.taps && pending; ++tap_row) {
        const Index source_row = from.rows.source(row, tap_row);
        if (source_row < 0) continue;
        Staging pixels;
        const Index first = __builtin_ctzll(needed), end = 64 - __builtin_clzll(needed);
        from.read(plane, source_row, first, end - first, pixels + first);
        // A zero times an infinite weight is not zero.
        Pixels live = check.finite ? 0 : needed;
        for (Index s = first; s < end; ++s) live |= Pixels{any(pixels[s] != 0)} << s;
        const Vec* filters = nullptr;
        each(live ? pending : 0, [&](Index j) {
          if (!(windows[j] & live)) return;
          if (!filters) filters = packed<Branches>(from, first_vector + v, plane, tap_row);
          add_taps<Branches>(from.columns, j, pixels, live, filters, sums[j]);
          if (!(inexact >> j & 1) && !unproven(j, sums[j])) pending ^= Pixels{1} << j;
        });
      }
    }
    each(pending, [&](Index j) {
      for (Index branch = 0; branch < Branches; ++branch)
        lines(v * Branches + branch)[j] = sums[j][branch];
    });
  }

  // One row of taps, for one plane of sources.
  template <int Branches>
  static void add_taps(const Reach& columns, Index j, const Vec* pixels, Pixels live,
                       const Vec* filters, Vec* sums) {
    constexpr int kChains = 4;
    Vec parts[kChains][Branches] = {};
    for (Index tap = 0; tap < columns.taps; ++tap, filters += kLanes * Branches) {
      const Index source = columns.source(j, tap);
      if (source < 0 || !(live >> source & 1)) continue;
      const float* pixel = reinterpret_cast<const float*>(pixels + source);
      unroll<kLanes * Branches>([&](int n) BCONV_INLINE_LAMBDA {
        parts[n / Branches % kChains][n % Branches] += pixel[n / Branches] * filters[n];
      });
    }
    unroll<Branches>([&](int b) BCONV_INLINE_LAMBDA {
      sums[b] += (parts[0][b] + parts[1][b]) + (parts[2][b] + parts[3][b]);
    });
  }

  // As [tap][source lane][branch], from the given row of taps on.
  template <int Branches, class From>
  const Vec* packed(const From& from, Index vector, Index plane, Index tap_row) {
    const Index width = from.columns.taps, taps = from.rows.taps * width;
    const Index size = taps * kLanes * Branches, tag = vector * from.planes.count + plane;
    const Index place = tag % min(kMostPacked, scratch_size(taps) / size);
    Vec* const filters = packed_ + place * size;
    if (std::exchange(tags_[place], tag) != tag) {
      if (from.planes.lanes(plane) < kLanes) std::memset(filters, 0, size * sizeof(Vec));
      for (Index n = 0; n < from.planes.lanes(plane) * Branches; ++n) {
        const auto [bank, image] = from.filter(plane, n / Branches, n % Branches);
        const Index together = bank.row_stride == width * bank.column_stride ? from.rows.taps : 1;
        for (Index i = 0; i < from.rows.taps; i += together) {
          Vec* const to = filters + i * width * kLanes * Branches + n;
          read_pixels(bank, {image, vector, i, 0, together * width},
                      [=](Index tap, Vec value) { to[tap * kLanes * Branches] = value; });
        }
      }
    }
    return filters + tap_row * width * kLanes * Branches;
  }

  Vec* const packed_;
  Index tags_[kMostPacked];
};

}  // namespace bconv::BCONV_ISA
