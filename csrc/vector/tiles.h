// Overlapping tiles. Position q of the tile whose outputs start at o holds input
// o·stride − padding + q, so a circular correlation leaves output o + j at position j·stride.
#pragma once

#include "simd.h"

namespace bconv::BCONV_ISA {

// One tile, along one axis.
struct Span {
  Index first_output, outputs;
  Index first_input, inputs;
  Index input_position;  // of first_input in the tile
};

// Which of a tile's inputs each of its outputs is a sum of or, if transposed, the other way round.
struct Reach {
  Span span;
  Index taps, stride, dilation;
  bool transposed;

  Index results() const { return transposed ? span.inputs : span.outputs; }

  // Negative if the tap meets nothing.
  Index source(Index result, Index tap) const {
    if (!transposed) {
      const Index input = result * stride + tap * dilation - span.input_position;
      return input < span.inputs ? input : -1;
    }
    Index output = result + span.input_position - tap * dilation;
    if (stride > 1) output = output % stride ? -1 : output / stride;
    return output < span.outputs ? output : -1;
  }

  // One bit for each.
  std::uint64_t sources(Index result) const {
    std::uint64_t bits = 0;
    for (Index tap = 0; tap < taps; ++tap) {
      if (const Index found = source(result, tap); found >= 0) bits |= std::uint64_t{1} << found;
    }
    return bits;
  }
};

// One axis of a convolution, cut into tiles.
class TiledAxis {
 public:
  TiledAxis(const Axis& axis, Index inputs, Index outputs, Index taps)
      : tiles(ceil_div(outputs, axis.step)),
        colours(min(tiles, ceil_div(axis.transform, axis.step * axis.stride))),
        axis_(axis),
        inputs_(inputs),
        outputs_(outputs),
        taps_(taps),
        halo_((taps - 1) * axis.dilation) {}

  const Index tiles;
  const Index colours;  // tiles this far apart share no input

  Span operator[](Index tile) const {
    const Index first_output = tile * axis_.step;
    const Index outputs = min(axis_.step, outputs_ - first_output);
    const Index origin = first_output * axis_.stride - axis_.padding;
    const Index begin = max(origin, 0);
    const Index end =
        min(origin + min((outputs - 1) * axis_.stride + 1 + halo_, axis_.transform), inputs_);
    if (end <= begin) return {first_output, outputs, 0, 0, 0};
    return {first_output, outputs, begin, end - begin, begin - origin};
  }

  Reach reach(Span span, bool transposed = false) const {
    return {span, taps_, axis_.stride, axis_.dilation, transposed};
  }

  // One bit for each tap that meets an input.
  std::uint64_t taps_in_use() const {
    std::uint64_t bits = 0;
    for (Index tap = 0; tap < taps_; ++tap) {
      const Index offset = tap * axis_.dilation - axis_.padding;
      const Index output = offset < 0 ? ceil_div(-offset, axis_.stride) : 0;
      bits |= std::uint64_t{output < outputs_ && output * axis_.stride + offset < inputs_} << tap;
    }
    return bits;
  }

 private:
  const Axis axis_;
  const Index inputs_, outputs_, taps_, halo_;
};

struct Tile {
  Index number, image;
  Span rows, columns;
  Index colour;
};

// All tiles of a batch, numbered by image, row and column.
struct Tiling {
  Index images;
  TiledAxis rows, columns;

  Index per_image() const { return rows.tiles * columns.tiles; }
  Index colours() const { return rows.colours * columns.colours; }

  Tile operator[](Index number) const {
    const Index column = number % columns.tiles, row = number / columns.tiles % rows.tiles;
    return {number, number / columns.tiles / rows.tiles, rows[row], columns[column],
            row % rows.colours * columns.colours + column % columns.colours};
  }
};

}  // namespace bconv::BCONV_ISA
