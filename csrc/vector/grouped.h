// What both passes of a depthwise or small-group convolution share.
//
// One lane is one group. A thread takes a bundle of vectors of groups through a run of tiles, and
// goes down each tile a band of rows at a time, so that a band stays in cache from reading x to
// writing the result. A tile of x is copied with its padding, and every window is then alike.
#pragma once

#include "activations.h"
#include "grouped_planes.h"
#include "grouped_sums.h"

namespace bconv::BCONV_ISA::grouped {

inline Range outputs_of(const Axis& axis, Index tile, Index outputs) {
  return {tile * axis.step, min((tile + 1) * axis.step, outputs)};
}

// The inputs, padding included, that these outputs read.
inline Range inputs_of(const Axis& axis, Index taps, Range outputs) {
  return {outputs.first * axis.stride - axis.padding,
          (outputs.end - 1) * axis.stride - axis.padding + (taps - 1) * axis.dilation + 1};
}

inline Range shifted(Range range, Index by) { return {range.first + by, range.end + by}; }

struct Steps {
  Index row, column;
};

inline void list_grid(Offset* list, Index rows, Index columns, Steps source, Steps other) {
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < columns; ++j)
      *list++ = offset_of(i * source.row + j * source.column, i * other.row + j * other.column);
  }
}

// Zeros all of each plane's first rows but the rectangle.
inline void clear_around(Planes planes, Index count, Index height, Range rows, Range columns) {
  for (Index plane = 0; plane < count; ++plane) {
    Vec* next = planes.at(plane);
    for (Index row = rows.first; row < rows.end; ++row) {
      for (; next < planes.at(plane, row, columns.first); ++next) *next = Vec{};
      next += columns.size();
    }
    for (; next < planes.at(plane, height); ++next) *next = Vec{};
  }
}

// Each thread's planes, for each vector of its bundle. An odd stride spreads them over the cache.
class PlaneBuffer {
 public:
  void reserve(Arena& arena, int threads, Index vectors, Index planes, Index rows, Index pitch) {
    planes_ = planes, stride_ = (rows * pitch) | 1, pitch_ = pitch;
    data_.reserve(arena, threads, vectors * planes * stride_);
  }
  Planes mine(Index vector = 0) const {
    return {data_.mine() + vector * planes_ * stride_, stride_, pitch_};
  }
  Index stride() const { return stride_; }
  Index pitch() const { return pitch_; }

 private:
  PerThread<Vec> data_;
  Index planes_ = 0, stride_ = 0, pitch_ = 0;
};

// The outputs of a tile that are computed, and the rectangle of the padded x that they read.
struct Patch {
  Range rows, columns, x_rows, x_columns;
};

class GroupedPass {
 protected:
  GroupedPass(const Grouped& args, Index outputs, Index height, Index width)
      : conv_(args),
        inputs_(args.weight[0].channels),
        outputs_(outputs / args.groups),
        planes_(outputs_ * args.branches),
        taps_(args.weight[0].height * args.weight[0].width),
        filter_size_(inputs_ * taps_ + 1),
        vectors_(vectors_for(args.groups)),
        down_(ceil_div(height, args.rows.step)),
        across_(ceil_div(width, args.columns.step)),
        images_(args.x.count / args.fold),
        input_copier_(inputs_, args.fold),
        output_copier_(outputs_, args.fold),
        filter_copier_(outputs_, 1) {}

  // For patches of up to this many outputs.
  void reserve(Arena& arena, Index rows, Index columns) {
    const Patch largest = patch_of({0, rows}, {0, columns});
    input_copier_.reserve(arena, conv_.threads);
    output_copier_.reserve(arena, conv_.threads);
    filter_copier_.reserve(arena, conv_.threads);
    lookahead_ = arena.take<Lookahead>(conv_.threads);
    x_.reserve(arena, conv_.threads, conv_.bundle, inputs_, largest.x_rows.size(),
               largest.x_columns.size());
    filters_.reserve(arena, conv_.threads, conv_.bundle * planes_ * filter_size_);
    pixels_.reserve(arena, conv_.threads, conv_.band * columns);
    window_ = arena.take<Offset>(inputs_ * taps_);
  }

  void fill_tables() const {
    input_copier_.fill_tables();
    output_copier_.fill_tables();
    filter_copier_.fill_tables();
    const Index height = conv_.weight[0].height, width = conv_.weight[0].width;
    const Steps steps{conv_.rows.dilation * x_.pitch(), conv_.columns.dilation};
    list_grid(window_, height, width, steps, {width, 1});
    const Offset next = offset_of(x_.stride(), taps_);
    for (Index i = taps_; i < inputs_ * taps_; ++i)
      window_[i] = {window_[i - taps_].source + next.source, window_[i - taps_].other + next.other};
  }

  Patch patch_of(Range rows, Range columns) const {
    return {rows, columns, inputs_of(conv_.rows, conv_.weight[0].height, rows),
            inputs_of(conv_.columns, conv_.weight[0].width, columns)};
  }

  // Calls visit(part, vectors, tiles) for this thread's share. Tiles are numbered by their place
  // and then by their image, so that the padding and the lists seldom change.
  template <class Visit>
  void share_out(Visit&& visit) const {
    const Index bundles = ceil_div(vectors_, conv_.bundle), parts = conv_.parts;
    const Index tiles = down_ * across_ * images_;
#pragma omp for schedule(static) nowait
    for (Index item = 0; item < parts * bundles; ++item) {
      const Index part = item / bundles, first = item % bundles * conv_.bundle;
      const Range vectors{first, min(first + conv_.bundle, vectors_)};
      for (Index i = 0; i < vectors.size(); ++i) read_filters(first + i, filters(i));
      visit(part, vectors, Range{tiles * part / parts, tiles * (part + 1) / parts});
    }
  }

  // For each output and branch: the taps of each input, then the bias.
  Vec* filters(Index slot) const { return filters_.mine() + slot * planes_ * filter_size_; }

  // Calls visit(branch, region, planes) for each input's taps, or else for the biases.
  template <class Visit>
  void each_filter(Index vector, Vec* filters, bool biases, Visit&& visit) const {
    const Index height = biases ? 1 : conv_.weight[0].height;
    const Index width = biases ? 1 : conv_.weight[0].width;
    for (Index branch = 0; branch < conv_.branches; ++branch) {
      for (Index input = 0; input < (biases ? 1 : inputs_); ++input) {
        Vec* const first = filters + branch * filter_size_ + (biases ? inputs_ : input) * taps_;
        visit(branch, Region{input, vector, {0, height}, {0, width}},
              Planes{first, conv_.branches * filter_size_, width});
      }
    }
  }

  // With an image for each input and a channel for each output.
  template <class T>
  static Images<T> as_images(Images<T> weight) {
    std::swap(weight.count, weight.channels);
    std::swap(weight.image_stride, weight.channel_stride);
    weight.streamed = false;
    return weight;
  }

  // The branches' results will be `pitch` apart from row to row.
  void begin_patch(const Patch& patch, Index pitch) const {
    const Range rows = shifted(patch.x_rows.within({0, conv_.x.height}), -patch.x_rows.first);
    const Range columns =
        shifted(patch.x_columns.within({0, conv_.x.width}), -patch.x_columns.first);
    clear_around(x_.mine(), conv_.bundle * inputs_, patch.x_rows.size(),
                 columns.size() ? rows : Range{}, columns);
    list_grid(pixels_.mine(), min(conv_.band, patch.rows.size()), patch.columns.size(), x_steps(),
              {pitch, 1});
  }

  // Calls visit(band, next band, slot) for each band of a tile, and each vector.
  template <class Visit>
  void each_band(const Patch& patch, Index image, Range vectors, Visit&& visit) const {
    const auto band_at = [&](Index row) { return Range{row, row + conv_.band}.within(patch.rows); };
    for (Index row = patch.rows.first; row < patch.rows.end; row += conv_.band) {
      const bool is_last = row + conv_.band >= patch.rows.end;
      const Index next_image = is_last ? (image + 1) % images_ : image;
      const Range next = band_at(is_last ? patch.rows.first : row + conv_.band);
      for (Index vector = vectors.first; vector < vectors.end; ++vector) {
        visit(Region{image, vector, band_at(row), patch.columns},
              Region{next_image, vector, next, patch.columns}, vector - vectors.first);
      }
    }
  }

  // What a band needs of x, and the band above it did not.
  Region new_inputs(const Patch& patch, const Region& band) const {
    const auto end_for = [&](Index row) {
      return inputs_of(conv_.rows, conv_.weight[0].height, {0, row}).end;
    };
    const bool is_first = band.rows.first == patch.rows.first;
    const Range rows{is_first ? patch.x_rows.first : end_for(band.rows.first),
                     end_for(band.rows.end)};
    return {band.image, band.vector, rows.within({0, conv_.x.height}),
            patch.x_columns.within({0, conv_.x.width})};
  }

  void read_x(const Patch& patch, const Region& band, Index slot) const {
    const Region region = new_inputs(patch, band);
    input_copier_.read(conv_.x, region,
                       x_.mine(slot).from(region.rows.first - patch.x_rows.first,
                                          region.columns.first - patch.x_columns.first));
  }

  // What is written past the caches is not read first.
  void expect_to_write(const PlaneCopier& copier, const Images<float>& images,
                       const Region& region) const {
    if (!(kCanStream && images.streamed && usable_in_place(images, Run{}) &&
          images.column_stride % kLanes == 0))
      copier.expect(read_only(images), region, lookahead());
  }

  Index multiplications(const Region& band) const {
    return band.rows.size() * band.columns.size() * planes_ * inputs_ * taps_;
  }

  const Vec* window_at(const Patch& patch, Index slot, Index row, Index column) const {
    return x_.mine(slot).data + (row - patch.rows.first) * x_steps().row +
           (column - patch.columns.first) * x_steps().column;
  }

  // Both branches of each output lie in neighbouring planes.
  void convolve(const Patch& patch, Index slot, Range band, Planes branches) const {
    sum_products({.points = {pixels_.mine(), band.size() * patch.columns.size()},
                  .terms = window(),
                  .source = window_at(patch, slot, band.first, patch.columns.first),
                  .factors = filters(slot),
                  .results = branches.data,
                  .planes = planes_,
                  .factor_stride = filter_size_,
                  .result_stride = branches.plane_stride,
                  .starts = filters(slot) + filter_size_ - 1},
                 lookahead());
  }

  // Adds the addend, if there is one, by way of `spare`.
  void add_addend(const Region& region, Planes sums, Planes spare, const PlaneCopier& copier,
                  Index count) const {
    if (!conv_.addend.data) return;
    spare.pitch = region.columns.size();
    copier.read(conv_.addend, region, spare);
    for (Index plane = 0; plane < count; ++plane) {
      for (Index row = 0; row < region.rows.size(); ++row) {
        Vec *const to = sums.at(plane, row), *const from = spare.at(plane, row);
        for (Index j = 0; j < spare.pitch; ++j) to[j] += from[j];
      }
    }
  }

  Lookahead& lookahead() const { return lookahead_[omp_get_thread_num()]; }
  List window() const { return {window_, inputs_ * taps_}; }
  Steps x_steps() const { return {conv_.rows.stride * x_.pitch(), conv_.columns.stride}; }
  bool is_plain() const { return conv_.branches == 1 && conv_.gate == Gate::kNone; }

  const Grouped& conv_;
  // Of one group.
  const Index inputs_, outputs_, planes_, taps_, filter_size_;
  const Index vectors_, down_, across_, images_;
  PlaneCopier input_copier_, output_copier_, filter_copier_;

 private:
  void read_filters(Index vector, Vec* filters) const {
    each_filter(vector, filters, false, [&](Index branch, const Region& region, Planes to) {
      filter_copier_.read(as_images(conv_.weight[branch]), region, to);
    });
    each_filter(vector, filters, true, [&](Index branch, const Region& region, Planes to) {
      if (conv_.bias[branch].data)
        return filter_copier_.read(as_images(conv_.bias[branch]), region, to);
      for (Index output = 0; output < outputs_; ++output) *to.at(output) = Vec{};
    });
    for (Index i = 0; i < planes_ * filter_size_ && conv_.fold > 1; ++i) {
      for (Index lane = conv_.groups; lane < conv_.fold * conv_.groups; ++lane)
        filters[i][lane] = filters[i][lane - conv_.groups];
    }
  }

  PlaneBuffer x_;
  PerThread<Vec> filters_;
  PerThread<Offset> pixels_;
  Offset* window_ = nullptr;
  Lookahead* lookahead_ = nullptr;
};

}  // namespace bconv::BCONV_ISA::grouped
