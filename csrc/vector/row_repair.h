// Computes again, by the convolution's definition, the pixels that a RowCheck flags.
//
// Blank source pixels and taps of zeros are skipped, so a blank window costs little and gives
// exactly zero. A value that is only faint is left as it is once a part of its sum stands out from
// the noise, unless its sign decides a gate. Filters are packed a plane of sources at a time, when
// first needed.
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

// One thread's direct convolution of single pixels, with a cache of packed filters.
class RowRepair {
 public:
  // In vectors. As `_repair_bytes` in bconv/ops/cpu/spectral.py.
  static constexpr Index scratch_size(Index taps) { return max(kCacheVectors, kLanes * taps); }

  explicit RowRepair(Vec* scratch) : packed_(scratch) {
    for (Bank& bank : banks_) bank.tag = -1;
  }

  // `lines` is row `row` of the tile, from vector `first_vector` on, before any bias.
  template <class G, int Branches, class From>
  BCONV_INLINE void repair(const RowCheck& check, const From& from, Index first_vector, Index row,
                           const Lines& lines) {
    const auto found = check.find<G, Branches>(lines, from.columns.results());
    if (!found.inexact && !found.faint) return;
    for (Index plane = 0; plane < check.vectors * Branches; ++plane) {
      const Target target{first_vector + plane / Branches, plane % Branches, plane, row};
      recompute(check, found, from, target, lines(plane));
    }
  }

 private:
  static constexpr Index kCacheVectors = (1 << 20) / sizeof(Vec), kMostPacked = 32;

  struct Target {
    Index vector, branch, plane, row;
  };

  // Filters as [tap][source lane].
  struct Bank {
    Index tag;
    const Vec* filters;
    std::uint64_t nonzero[kLargestTransform];  // for each row of taps, a bit for each column
  };

  template <class Visit>
  static BCONV_INLINE void each(Pixels pixels, Visit&& visit) {
    for (; pixels; pixels &= pixels - 1) visit(Index(__builtin_ctzll(pixels)));
  }

  template <class From>
  __attribute__((noinline)) void recompute(const RowCheck& check, const RowCheck::Findings& found,
                                           const From& from, const Target& target,
                                           const Line& line) {
    Vec sums[kLargestTransform];
    Pixels pending = 0, whole = found.inexact, needed = 0;
    for (Index j = 0; j < from.columns.results(); ++j) {
      if (!(whole >> j & 1) && !any(check.is_faint(target.plane, line[j], found.faint))) continue;
      if (check.gated && target.branch == 0)
        whole |= Pixels{any(check.is_near_zero(target.plane, line[j]))} << j;
      pending |= Pixels{1} << j;
      needed |= from.columns.sources(j);
      sums[j] = Vec{};
    }
    for (Index plane = 0; plane < from.planes.count && pending && needed; ++plane) {
      const Bank* bank = nullptr;
      for (Index tap_row = 0; tap_row < from.rows.taps && pending; ++tap_row) {
        const Index source_row = from.rows.source(target.row, tap_row);
        if (source_row < 0 || (check.finite && bank && !bank->nonzero[tap_row])) continue;
        Staging pixels;
        const Index first = __builtin_ctzll(needed), end = 64 - __builtin_clzll(needed);
        from.read(plane, source_row, first, end - first, pixels + first);
        // A zero times an infinite weight is not zero.
        Pixels live = check.finite ? 0 : needed;
        for (Index s = first; s < end; ++s) live |= Pixels{any(pixels[s] != 0)} << s;
        if (!(live & needed)) continue;
        if (!bank) bank = &packed(from, target, plane);
        each(check.finite ? bank->nonzero[tap_row] : ~0ull >> (64 - from.columns.taps),
             [&](Index tap) {
               const Vec* filters = bank->filters + (tap_row * from.columns.taps + tap) * kLanes;
               add_tap(from.columns, tap, filters, pixels, live, pending, sums);
             });
        each(pending & ~whole, [&](Index j) {
          const IntVec faint = check.is_faint(target.plane, line[j], found.faint);
          pending ^= Pixels{!any(faint & ~check.stands_out(target.plane, sums[j], found.faint))}
                     << j;
        });
      }
    }
    each(pending, [&](Index j) { line[j] = sums[j]; });
  }

  static BCONV_INLINE void add_tap(const Reach columns, Index tap, const Vec* filters,
                                   const Vec* pixels, Pixels live, Pixels pending, Vec* sums) {
    Vec held[kLanes];
    unroll<kLanes>([&](int lane) BCONV_INLINE_LAMBDA { held[lane] = filters[lane]; });
    each(pending, [&](Index j) BCONV_INLINE_LAMBDA {
      const Index source = columns.source(j, tap);
      if (source < 0 || !(live >> source & 1)) return;
      const float* pixel = reinterpret_cast<const float*>(pixels + source);
      Vec parts[2] = {};
      unroll<kLanes>([&](int lane)
                         BCONV_INLINE_LAMBDA { parts[lane % 2] += pixel[lane] * held[lane]; });
      sums[j] += parts[0] + parts[1];
    });
  }

  template <class From>
  const Bank& packed(const From& from, const Target& target, Index plane) {
    const Index width = from.columns.taps, taps = from.rows.taps * width, size = taps * kLanes;
    const Index tag = (target.vector * from.planes.count + plane) * 2 + target.branch;
    const Index place = tag % min(kMostPacked, scratch_size(taps) / size);
    Bank& bank = banks_[place];
    if (std::exchange(bank.tag, tag) == tag) return bank;
    Vec* const filters = packed_ + place * size;
    if (from.planes.lanes(plane) < kLanes) std::memset(filters, 0, size * sizeof(Vec));
    for (Index lane = 0; lane < from.planes.lanes(plane); ++lane) {
      const auto [weight, image] = from.filter(plane, lane, target.branch);
      const Index together = weight.row_stride == width * weight.column_stride ? from.rows.taps : 1;
      for (Index i = 0; i < from.rows.taps; i += together) {
        Vec* const to = filters + i * width * kLanes + lane;
        read_pixels(weight, {image, target.vector, i, 0, together * width},
                    [=](Index tap, Vec value) { to[tap * kLanes] = value; });
      }
    }
    for (Index i = 0, tap = 0; i < from.rows.taps; ++i) {
      bank.nonzero[i] = 0;
      for (Index j = 0; j < width; ++j, ++tap) {
        IntVec nonzero{};
        for (Index lane = 0; lane < kLanes; ++lane) nonzero |= filters[tap * kLanes + lane] != 0;
        bank.nonzero[i] |= std::uint64_t{any(nonzero)} << j;
      }
    }
    bank.filters = filters;
    return bank;
  }

  Vec* const packed_;
  Bank banks_[kMostPacked];
};

}  // namespace bconv::BCONV_ISA
