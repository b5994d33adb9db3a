// The products of a block, without ever holding all of the transformed filters.
//
// With few tiles or wide layers those would be most of the memory traffic. Here the block
// is packed for all frequencies first. A thread then takes a few columns of the filters' matrices,
// transforms a chunk of their rows into a buffer that stays in its cache, and uses it at once.
#pragma once

#include "fourier_filters.h"

namespace bconv::BCONV_ISA {

// Multiplies a block by filters that are transformed a chunk at a time.
class ChunkedProducts {
 public:
  // The filters' matrices have a row for each lane of `rows`.
  ChunkedProducts(Chunk chunk, Index bins, Planes rows, Index columns)
      : chunk_(chunk),
        bins_(bins),
        rows_(rows),
        columns_(columns),
        buffers_(bins, chunk.rows * kLanes, chunk.columns) {}

  void reserve(Arena& arena, Index block, int threads) {
    packed_ = arena.take<Packed>(bins_ * rows_.count * round_up(block, kBlockRows));
    buffers_.reserve(arena, threads);
  }

  Index column_parts() const { return ceil_div(columns_, chunk_.columns); }
  Index row_parts() const { return ceil_div(rows_.count, chunk_.rows); }

  void pack_bin(Matrix slots, Index tiles, Index bin) const {
    for (Index part = 0; part < row_parts(); ++part) {
      const PackedTiles to = packed(tiles, part, bin);
      pack({slots.at(0, to.planes.first), slots.row_stride, slots.column_stride}, to);
    }
  }

  // One part of the columns of sum_over_channels. results(bin, column) is where it goes, and
  // transform(row, column, fourier) gives one plane of the filters.
  template <class Results, class TransformFilter>
  void apply_filters(Index tiles, Index column_part, Results&& results,
                     TransformFilter&& transform) const {
    const FourierFilters buffer = my_buffer();
    const Index first = column_part * chunk_.columns, columns = columns_in(column_part);
    for (Index part = 0; part < row_parts(); ++part) {
      each_filter(part, column_part, transform);
      for (Index bin = 0; bin < bins_; ++bin) {
        Prefetcher prefetcher;
        if (bin + 1 < bins_) {
          buffer.prefetch(bin + 1, prefetcher);
          prefetcher.add(packed(tiles, part, bin + 1));
          prefetcher.add(results(bin + 1, first), tiles, columns);
          prefetcher.spread_over(prefetch_steps(tiles, columns));
        }
        sum_over_channels(packed(tiles, part, bin), buffer.at(bin), columns, results(bin, first),
                          part > 0, prefetcher);
      }
    }
  }

  // One chunk of sum_over_tiles with inputs(bin, column), handed to recover(row, column, fourier).
  template <class Inputs, class RecoverFilter>
  void correlate(Index tiles, Index part, Index column_part, Inputs&& inputs,
                 RecoverFilter&& recover) const {
    const FourierFilters buffer = my_buffer();
    const Index first = column_part * chunk_.columns, columns = columns_in(column_part);
    for (Index bin = 0; bin < bins_; ++bin) {
      const PackedTiles a = packed(tiles, part, bin);
      Prefetcher prefetcher;
      if (bin + 1 < bins_) {
        buffer.prefetch(bin + 1, prefetcher);
        prefetcher.add(packed(tiles, part, bin + 1));
        prefetcher.add(inputs(bin + 1, first), tiles, columns);
        prefetcher.spread_over(prefetch_steps(a.planes.count * kLanes, columns));
      }
      sum_over_tiles(a, inputs(bin, first), columns, buffer.at(bin), false, prefetcher);
    }
    each_filter(part, column_part, recover);
  }

 private:
  FourierFilters my_buffer() const { return buffers_.copy(thread_number()); }
  Planes rows_in(Index part) const { return rows_.part(part * chunk_.rows, chunk_.rows); }
  Index columns_in(Index part) const {
    return min(chunk_.columns, columns_ - part * chunk_.columns);
  }

  // Laid out [part][bin], as it is read.
  PackedTiles packed(Index tiles, Index part, Index bin) const {
    const Planes planes = rows_in(part);
    const Index before = planes.first * bins_ + bin * planes.count;
    return {packed_ + before * round_up(tiles, kBlockRows), tiles, planes};
  }

  template <class Visit>
  void each_filter(Index part, Index column_part, Visit&& visit) const {
    const FourierFilters buffer = my_buffer();
    const Planes planes = rows_in(part);
    for (Index plane = 0; plane < planes.count; ++plane) {
      for (Index row = plane * kLanes; row < plane * kLanes + planes.lanes(plane); ++row) {
        for (Index column = 0; column < columns_in(column_part); ++column) {
          visit(planes.first * kLanes + row, column_part * chunk_.columns + column,
                buffer.row(row).planes(column));
        }
      }
    }
  }

  const Chunk chunk_;
  const Index bins_;
  const Planes rows_;
  const Index columns_;
  FourierFilters buffers_;
  Packed* packed_ = nullptr;
};

}  // namespace bconv::BCONV_ISA
