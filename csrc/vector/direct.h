// What the forward and backward passes of the direct convolution share. It serves the layers that
// a transform would not repay: small filters, strides, few channels or few pixels.
//
// A slot holds a tile of x with its padding, as [plane][tile][row][column]. A weight is a matrix
// [output][term], with the terms of a patch in the order that the weight has them in memory. It is
// packed a piece at a time, anew for each block, so no copy of it is ever whole. Values on the
// output's pixels are held in strips of planes, as [strip][tile][row][column][plane].
//
// To multiply in bfloat16, two terms of each sum share a lane. In a sum over channels, each even
// plane takes in the next one. In a sum over pixels, each pixel takes in its right neighbour.
#pragma once

#include "arena.h"
#include "bfloat16.h"
#include "gate.h"
#include "indexed.h"
#include "pass.h"

namespace bconv::BCONV_ISA {

constexpr Index kStripFloats = kStripVectors * kLanes;
// Rows of a piece of a weight's gradient.
constexpr Index kPieceTerms = 192;

inline float* floats(Vec* vectors) { return reinterpret_cast<float*>(vectors); }

// A pass whose slots hold padded tiles of pixels.
class DirectPass : protected Pass {
 protected:
  template <class Args>
  explicit DirectPass(const Args& conv)
      : Pass(conv),
        taps_(conv.weight[0].height * conv.weight[0].width),
        terms_(inputs_ * taps_),
        strips_(ceil_div(out_.count, kStripVectors)),
        paired_(conv.factors != Factors::kFloats),
        channels_first_(paired_ || conv.weight[0].channel_stride != 1),
        plane_size_((conv.block * conv.rows.transform * conv.columns.transform) | 1),
        strip_size_(conv.block * conv.rows.step * conv.columns.step * kStripVectors),
        slots_size_(vectors_for(inputs_) * plane_size_) {}

  void reserve(Arena& arena) {
    x_ = arena.take<Vec>(conv_.teams * slots_size_);
    patch_ = arena.take<Index>(terms_);
    pixels_.reserve(arena, conv_.threads, (paired_ ? 4 : 2) * strip_size_ / kStripVectors);
  }

  void fill_tables() {
    for (Index tap = 0; tap < taps_; ++tap) {
      const Index offset = tap_offset(tap);
      for (Index input = 0; input < inputs_; ++input) {
        patch_[channels_first_ ? input * taps_ + tap : tap * inputs_ + input] =
            input / kLanes * plane_size_ * kLanes + input % kLanes + offset;
      }
    }
    for (Index i = 0; i < kPieceTerms; ++i) packed_rows_[i] = i * kStripFloats;
    for (Index i = 0; i < kStripVectors; ++i) packed_columns_[i] = i * kLanes;
  }

  Index tap_offset(Index tap) const {
    const Index width = conv_.weight[0].width;
    return kLanes * (tap / width * conv_.rows.dilation * conv_.columns.transform +
                     tap % width * conv_.columns.dilation);
  }

  // Leaves only the terms of the even planes, and returns their number.
  Index pair_terms() {
    Index count = 0;
    for (Index term = 0; term < terms_; ++term) {
      if (term / (kLanes * taps_) % 2 == 0) patch_[count++] = patch_[term];
    }
    return count;
  }

  // Terms [first, first + count) of a patch, against the rows of a packed piece.
  Offsets patch(Index first, Index count) const { return {patch_ + first, packed_rows_, count}; }
  Offsets packed(const Index* into_a, Index count) const { return {into_a, packed_rows_, count}; }

  Columns strip_columns(Index strip) const {
    return {packed_columns_, min(kStripVectors, out_.count - strip * kStripVectors)};
  }

  // Each output pixel of the block: where its patch starts, and where it lies in a strip.
  // With `pairs`, the same for the first pixel of each pair.
  Offsets list_pixels(const Block& block, bool pairs = false) const {
    const Index most = strip_size_ / kStripVectors;
    Index *const patches = pixels_.mine() + pairs * 2 * most, *const places = patches + most;
    const Index across = conv_.columns.stride;
    Index count = 0;
    for (Index number = 0; number < block.tiles; ++number) {
      const Tile tile = tiling_[block.first + number];
      for (Index i = 0; i < tile.rows.outputs; ++i) {
        const Index patch = slot_row(number, i * conv_.rows.stride), place = strip_row(number, i);
        for (Index next = 0; next < tile.columns.outputs; next += 1 + pairs, ++count) {
          const Index j = pairs ? pair_start(next, tile.columns.outputs) : next;
          patches[count] = (patch + j * across) * kLanes;
          places[count] = (place + j * kStripVectors) * kLanes;
        }
      }
    }
    return {patches, places, count};
  }

  // An odd row's last pixel pairs with the one before it, which then has a factor of zero. Past the
  // row's end there might be an infinity that this sum should not see; one before it can only
  // become a NaN.
  static Index pair_start(Index column, Index columns) { return max(0, min(column, columns - 2)); }

  Index slot_row(Index number, Index row) const {
    return (number * conv_.rows.transform + row) * conv_.columns.transform;
  }
  Index strip_row(Index number, Index row) const {
    return (number * conv_.rows.step + row) * conv_.columns.step * kStripVectors;
  }
  Vec* x_slots(const Block& block) const { return x_ + block.team * slots_size_; }

  // Calls visit(run, pixels) for the part of a slot that lies inside the image.
  template <class Visit>
  void each_input_row(const WorkItem& item, Group group, Vec* slots, Visit&& visit) const {
    const Span rows = item.tile.rows, columns = item.tile.columns;
    for (Index i = 0; i < rows.inputs; ++i) {
      Vec* row = slots + slot_row(item.slot, rows.input_position + i) + columns.input_position;
      for (Index v = group.first; v < group.first + group.count; ++v) {
        visit(input_run(item.tile, v, i), row + v * plane_size_);
      }
    }
  }

  void clear_slot(const WorkItem& item, Group group, Vec* slots) const {
    for (Index v = group.first; v < group.first + group.count; ++v) {
      std::memset(slots + v * plane_size_ + slot_row(item.slot, 0), 0,
                  slot_row(1, 0) * sizeof(Vec));
    }
  }

  void fill_input(const WorkItem& item, Group group) const {
    const bool padded = item.tile.rows.inputs * item.tile.columns.inputs < slot_row(1, 0);
    if (padded) clear_slot(item, group, x_slots(item.block));
    each_input_row(item, group, x_slots(item.block), [&](const Run& run, Vec* pixels) {
      read_pixels(conv_.x, run, [=](Index j, Vec pixel) { pixels[j] = pixel; });
    });
  }

  // One row of pixels, the terms, whose channels are the outputs. The next piece is prefetched.
  template <class T>
  Images<T> as_matrix(const Images<T>& weight) const {
    return {weight.data,    1, outputs_, 1, terms_, 0, terms_, kTermsAtOnce / kRowsAhead, 1,
            weight.bfloat16};
  }

  const Index taps_, terms_, strips_;
  const bool paired_, channels_first_;
  const Index plane_size_, strip_size_, slots_size_;

 private:
  Vec* x_ = nullptr;
  Index* patch_ = nullptr;
  PerThread<Index> pixels_;
  Index packed_rows_[kPieceTerms], packed_columns_[kStripVectors];
};

}  // namespace bconv::BCONV_ISA
