// The small complex matrix products at one frequency: C = A·conj(B), or C += A·conj(B).
//
// Three real products stand in for four. With A = a + ib and B = c + id,
//   re = Σ ac + Σ bd,   im = Σ (a + b)(c − d) − Σ ac + Σ bd.
// A is packed with its sums and broadcast one number at a time; B and C are read in place, with
// their columns along the lanes. A block of C fills three quarters of the registers.
#pragma once

#include "planes.h"
#include "transform.h"

namespace bconv::BCONV_ISA {

constexpr int kBlockRows = 4;

// One vector of complex numbers, with the sums that the three-product form needs.
struct Packed {
  float re[kLanes], im[kLanes], sum[kLanes];
};

// Vectors of complex numbers, in rows and columns.
struct Matrix {
  Complex* data;
  Index row_stride, column_stride;
  Complex* at(Index row, Index column) const {
    return data + row * row_stride + column * column_stride;
  }
};

// One frequency of several tiles, packed as [plane][tile].
struct PackedTiles {
  Packed* data;
  Index tiles;
  Planes planes;

  Index padded_tiles() const { return round_up(tiles, kBlockRows); }
  Index size() const { return planes.count * padded_tiles(); }
};

// Asks for the next frequency's operands, so that they arrive during the products. A burst of
// requests fills the processor's few miss buffers and stalls it, so the innermost loop makes one
// for each term, and only the rest go out between blocks.
class Prefetcher {
 public:
  struct Stream {
    const Complex* next;
    Index stride, left;

    BCONV_INLINE void ask() {
      prefetch(next, sizeof(Complex));
      next += stride;
    }
  };

  void add(const Complex* first, Index stride, Index count) {
    streams_[stream_count_++] = {first, stride, count};
    total_ += count;
  }

  void add(Matrix matrix, Index rows, Index columns) {
    for (Index column = 0; column < columns && stream_count_ < kStreams; ++column) {
      add(matrix.at(0, column), matrix.row_stride, rows);
    }
  }

  void add(PackedTiles tiles) {
    add(reinterpret_cast<const Complex*>(tiles.data), 1, tiles.size() * 3 / 2);
  }

  void spread_over(Index steps) { per_step_ = ceil_div(total_, steps); }

  // Up to `count` operands. Asking past their end is harmless.
  BCONV_INLINE Stream take(Index count) {
    if (stream_count_ == 0) return {reinterpret_cast<const Complex*>(this), 0, 0};
    Stream& stream = streams_[stream_count_ - 1];
    const Stream taken{stream.next, stream.stride, min(count, stream.left)};
    stream.next += taken.left * stream.stride;
    if ((stream.left -= taken.left) == 0) --stream_count_;
    return taken;
  }

  // Before a block of `terms` terms.
  BCONV_INLINE void step(Index terms) {
    for (Index budget = per_step_ - terms; budget > 0 && stream_count_ > 0;) {
      Stream stream = take(budget);
      for (Index i = 0; i < stream.left; ++i) stream.ask();
      budget -= stream.left;
    }
  }

 private:
  static constexpr int kStreams = 10;
  Stream streams_[kStreams];
  int stream_count_ = 0;
  Index total_ = 0, per_step_ = 0;
};

// `tiles` has a row for each tile and a column for each plane.
void pack(Matrix tiles, PackedTiles packed);

// How many times a product with a result of this size steps its prefetcher.
Index prefetch_steps(Index rows, Index columns);

// out[tile] = Σ_channel a[tile][channel] · conj(filters[channel]), for the padded tiles.
void sum_over_channels(PackedTiles a, Matrix filters, Index columns, Matrix out, bool accumulate,
                       Prefetcher& prefetcher);

// out[channel] = Σ_tile a[tile][channel] · conj(tiles[tile]), with kLanes rows for each plane.
void sum_over_tiles(PackedTiles a, Matrix tiles, Index columns, Matrix out, bool accumulate,
                    Prefetcher& prefetcher);

}  // namespace bconv::BCONV_ISA
