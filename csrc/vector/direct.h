// What the forward and backward passes of the direct convolution share. It serves the layers that
// a transform would not repay: small filters, strides, few channels or few pixels.
//
// x's tiles are held in slots. A weight is a matrix [output][term], with the terms of a patch in
// the order that the weight has them in memory. It is packed a piece at a time, anew for each
// block, so no copy of it is ever whole. Values on the output's pixels are held in strips of
// planes, as [strip][tile][row][column][plane]. If the last plane of u is at most half full, v's
// shares it in the products.
//
// To multiply in bfloat16, two terms of each sum share a lane. In a sum over inputs, the first half
// takes in the second; over outputs, each even plane the next one; and over pixels, each pixel its
// right neighbour.
#pragma once

#include "gate.h"
#include "indexed.h"
#include "slots.h"

namespace bconv::BCONV_ISA {

constexpr Index kStripFloats = kStripVectors * kLanes;
// Rows of a piece of a weight's gradient.
constexpr Index kPieceTerms = 192;

inline float* floats(Vec* vectors) { return reinterpret_cast<float*>(vectors); }

// Row `output` of one branch's weights.
struct Filter {
  Index branch, output;
};

// A pass whose slots hold padded tiles of pixels.
class DirectPass : protected Pass {
 protected:
  // The slots have `channels` of x.
  template <class Args>
  DirectPass(const Args& conv, Index channels)
      : Pass(conv),
        taps_(conv.weight[0].height * conv.weight[0].width),
        terms_(inputs_ * taps_),
        strips_(ceil_div(out_.count, kStripVectors)),
        paired_(conv.factors != Factors::kFloats),
        channels_first_(paired_ || conv.weight[0].channel_stride != 1),
        shares_plane_(branches_ == 2 && (outputs_ - 1) % kLanes < kLanes / 2),
        strip_size_(conv.block * conv.rows.step * conv.columns.step * kStripVectors),
        x_(conv, channels, conv.x.channel_stride == 1 ? min(channels, kLanes) : 1) {}

  void reserve(Arena& arena) {
    x_.reserve(arena, conv_.teams);
    patch_ = arena.take<Index>(terms_);
    pixels_.reserve(arena, conv_.threads, 2 * strip_size_ / kStripVectors);
  }

  void fill_tables() {
    // Divisions are slow, so each is made once.
    const Index input_step = channels_first_ ? taps_ : 1, tap_step = channels_first_ ? 1 : inputs_;
    for (Index tap = 0; tap < taps_; ++tap) patch_[tap * tap_step] = tap_offset(x_, tap);
    for (Index input = 1; input < x_.channels(); ++input) {
      const Index offset = x_.channel_offset(input);
      for (Index tap = 0; tap < taps_; ++tap)
        patch_[input * input_step + tap * tap_step] = offset + patch_[tap * tap_step];
    }
    for (Index i = 0; i < kPieceTerms; ++i) packed_rows_[i] = i * kStripFloats;
    for (Index i = 0; i < kStripVectors; ++i) packed_columns_[i] = i * kLanes;
  }

  Index tap_offset(const Slots& slots, Index tap) const {
    const Index width = conv_.weight[0].width;
    return slots.pixel_offset(0, tap / width * conv_.rows.dilation,
                              tap % width * conv_.columns.dilation);
  }

  // Terms [first, first + count) of a patch, against the rows of a packed piece.
  Offsets patch(Index first, Index count) const { return {patch_ + first, packed_rows_, count}; }
  Offsets packed(const Index* into_a, Index count) const { return {into_a, packed_rows_, count}; }

  Columns strip_columns(Index strip) const {
    const Index planes = out_.count - shares_plane_;
    return {packed_columns_, min(kStripVectors, planes - strip * kStripVectors)};
  }

  bool is_shared(Index plane) const { return shares_plane_ && plane == out_.count - 2; }

  // What a lane of a plane stands for in the products. Its output may be past the last.
  Filter filter_of(Index plane, Index lane) const {
    const Index first = (branches_ == 2 ? plane / 2 : plane) * kLanes;
    if (is_shared(plane) && lane >= kLanes / 2) return {1, first + lane - kLanes / 2};
    return {branches_ == 2 ? plane % 2 : 0, first + lane};
  }

  // Each output pixel of the block: where its patch starts in the slots, and where it lies in a
  // strip. With `pairs`, the same for the first pixel of each pair. It replaces the last list.
  Offsets list_pixels(const Block& block, const Slots& slots, bool pairs = false) const {
    Index *const patches = pixels_.mine(), *const places = patches + strip_size_ / kStripVectors;
    const Index across = slots.pixel_offset(0, 0, conv_.columns.stride);
    Index count = 0;
    for (Index number = 0; number < block.tiles; ++number) {
      const Tile tile = tiling_[block.first + number];
      const Index columns = tile.columns.outputs;
      for (Index i = 0; i < tile.rows.outputs; ++i) {
        const Index patch = slots.pixel_offset(number, i * conv_.rows.stride, 0);
        const Index place = strip_row(number, i) * kLanes;
        const auto add = [&](Index j) BCONV_INLINE_LAMBDA {
          patches[count] = patch + j * across;
          places[count++] = place + j * kStripFloats;
        };
        if (pairs) {
          for (Index j = 0; j < columns; j += 2) add(pair_start(j, columns));
        } else {
          for (Index j = 0; j < columns; ++j) add(j);
        }
      }
    }
    return {patches, places, count};
  }

  // An odd row's last pixel pairs with the one before it, which then has a factor of zero. Past the
  // row's end there might be an infinity that this sum should not see; one before it can only
  // become a NaN.
  static Index pair_start(Index column, Index columns) { return max(0, min(column, columns - 2)); }

  Index strip_row(Index number, Index row) const {
    return (number * conv_.rows.step + row) * conv_.columns.step * kStripVectors;
  }

  const Index taps_, terms_, strips_;
  const bool paired_, channels_first_, shares_plane_;
  const Index strip_size_;
  Slots x_;

 private:
  Index* patch_ = nullptr;
  PerThread<Index> pixels_;
  Index packed_rows_[kPieceTerms], packed_columns_[kStripVectors];
};

}  // namespace bconv::BCONV_ISA
