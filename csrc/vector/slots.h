// A block's tiles of an input-sized array, with their padding, in the direct kernels' own memory.
//
// They lie as [plane][tile][row][column][lane], and a plane may have any number of lanes. x is only
// ever broadcast, so it keeps the order that it came in: with the channels first a plane has one
// lane, and nothing is transposed. Few channels leave no gaps.
#pragma once

#include "arena.h"
#include "bfloat16.h"
#include "pass.h"

namespace bconv::BCONV_ISA {

class Slots {
 public:
  Slots(const Convolution& conv, Index channels, Index lanes)
      : channels_(channels),
        lanes_(lanes),
        pitch_(conv.columns.transform * lanes),
        slot_size_(conv.rows.transform * pitch_),
        // An odd number of vectors spreads the planes over the cache.
        plane_size_(round_up(conv.block * slot_size_, kLanes) | kLanes),
        team_size_(ceil_div(channels, lanes) * plane_size_) {}

  void reserve(Arena& arena, Index teams) { data_ = arena.take<float>(teams * team_size_); }

  Index channels() const { return channels_; }
  Index lanes() const { return lanes_; }
  float* of(const Block& block) const { return data_ + block.team * team_size_; }

  // The offsets of a channel and of a pixel add up.
  Index channel_offset(Index channel) const {
    return channel / lanes_ * plane_size_ + channel % lanes_;
  }
  Index pixel_offset(Index slot, Index row, Index column) const {
    return slot * slot_size_ + row * pitch_ + column * lanes_;
  }
  // Of the part of a slot that lies inside the image.
  Index inner_offset(const WorkItem& item, Index row) const {
    return pixel_offset(0, item.tile.rows.input_position + row, item.tile.columns.input_position);
  }

  // Calls visit(first channel, slot) for each plane of this group of channels.
  template <class Visit>
  void each_plane(const WorkItem& item, Index group, Visit&& visit) const {
    const Group planes(channels_, group);
    const Index first = planes.first * kLanes;
    float* slot = of(item.block) + channel_offset(first) + item.slot * slot_size_;
    for (Index i = 0; i < planes.channels; i += lanes_, slot += plane_size_) visit(first + i, slot);
  }

  void clear(const WorkItem& item, Index group) const {
    each_plane(item, group,
               [&](Index, float* slot) { std::memset(slot, 0, slot_size_ * sizeof(float)); });
  }

  // With `paired`, the slots have half of x's channels, and each takes in one of the second half.
  void fill(const Images<const float>& x, const WorkItem& item, Index group, bool paired) const {
    if (item.tile.rows.inputs * item.tile.columns.inputs * lanes_ < slot_size_) clear(item, group);
    with_factors(x.bfloat16, paired, [&]<class Element, bool Paired>() {
      const auto* from = reinterpret_cast<const Element*>(start_of(x, input_run(item.tile, 0, 0)));
      each_plane(item, group, [&](Index channel, float* slot) {
        copy<Paired>(x, from + channel * x.channel_stride, slot + inner_offset(item, 0), item.tile,
                     channel);
      });
    });
  }

  // Each pixel takes in the one `stride` columns to its right, or zero if the tile has one column.
  void pair_pixels(const WorkItem& item, Index group, Index stride) const {
    const Index partner = item.tile.columns.outputs > 1 ? stride * lanes_ : 0;
    const Index size = slot_size_ - partner;
    each_plane(item, group, [=](Index, float* slot) {
      for (Index i = 0; i < size; i += kLanes) {
        const int count = int(min(kLanes, size - i));
        const Vec second = partner ? load(slot + i + partner, count) : Vec{};
        store(slot + i, pair_of(load(slot + i, count), second), count);
      }
    });
  }

 private:
  template <bool Paired, class Element>
  void copy(const Images<const float>& x, const Element* from, float* to, const Tile& tile,
            Index channel) const {
    const Index lanes = lanes_, pitch = pitch_, along = x.column_stride, down = x.row_stride;
    const Index partner = channels_ * x.channel_stride;
    const Index ahead = max(kRowsAhead * down, x.channel_stride);
    const auto move = [=](const Element* there, float* here, int count,
                          int partners) BCONV_INLINE_LAMBDA {
      prefetch(there + ahead);
      if (Paired) prefetch(there + partner + ahead);
      store(here, load_factors<Paired>(there, count, partner, partners), count);
    };
    const int own = int(min(lanes, channels_ - channel));
    const int partners = int(max(0, min(own, x.channels - channels_ - channel)));
    const Index rows = tile.rows.inputs, columns = tile.columns.inputs;
    if (along != lanes || (lanes > 1 && lanes != x.channels)) {
      for (Index i = 0; i < rows; ++i, from += down, to += pitch) {
        for (Index j = 0; j < columns; ++j) move(from + j * along, to + j * lanes, own, partners);
      }
      return;
    }
    // A row has no gaps on either side.
    const Index length = columns * lanes;
    for (Index i = 0; i < rows; ++i, from += down, to += pitch) {
      for (Index j = 0; j < length; j += kLanes) {
        const int count = int(min(kLanes, length - j));
        move(from + j, to + j, count, partners * count);
      }
    }
  }

  const Index channels_, lanes_, pitch_, slot_size_, plane_size_, team_size_;
  float* data_ = nullptr;
};

}  // namespace bconv::BCONV_ISA
