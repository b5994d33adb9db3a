// What both passes of a depthwise or small-group convolution share.
//
// A slot is the groups that one vector spans. If they are fewer than its lanes, several images lie
// side by side in it, and count as one. If it spans one group, its lanes are columns instead.
// A thread takes a bundle of slots through a run of tiles. A tile stays in cache from reading x to
// writing the result, while the next is prefetched. x is copied with its padding, so that every
// window is alike.
#pragma once

#include <numeric>

#include "activations.h"
#include "arena.h"
#include "grouped_planes.h"
#include "grouped_sums.h"
#include "pixels.h"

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

// The first lanes, over and over. Their count is a power of two.
template <int Size = 1>
BCONV_INLINE Vec repeated(Vec value, int count) {
  Vec other = value;
  if (Size >= count) swap_blocks<Size>(value, other, std::make_integer_sequence<int, kLanes>{});
  if constexpr (2 * Size < kLanes) return repeated<2 * Size>(value, count);
  return value;
}

// Each of the first lanes gets the sum of those to which `repeated` would copy it.
template <int Size = 1>
BCONV_INLINE Vec summed(Vec value, int count) {
  if (Size >= count) {
    Vec other = value;
    swap_blocks<Size>(value, other, std::make_integer_sequence<int, kLanes>{});
    value += other;
  }
  if constexpr (2 * Size < kLanes) return summed<2 * Size>(value, count);
  return value;
}

// Outputs this far apart lie as far apart in x as taps that are `taps` apart.
struct Spacing {
  explicit Spacing(const Axis& axis)
      : outputs(axis.dilation / std::gcd(axis.stride, axis.dilation)),
        taps(axis.stride / std::gcd(axis.stride, axis.dilation)) {}
  const Index outputs, taps;
};

// Zeros each plane's first rows, but for the whole vectors within the rectangle.
inline void clear_around(const Planes planes, Index count, Index height, Range rows,
                         Range columns) {
  const Index left = round_up(columns.first * planes.unit, kLanes);
  const Index right = max(left, columns.end * planes.unit / kLanes * kLanes);
  for (Index plane = 0; plane < count; ++plane) {
    float* next = planes.at(plane);
    const auto clear_to = [&](const float* end) BCONV_INLINE_LAMBDA {
      for (; next < end; next += kLanes) {
        store(next, Vec{});
        asm("" : "+r"(next));  // a call to memset would take longer
      }
    };
    for (Index row = rows.first; row < rows.end; ++row, next += right - left)
      clear_to(planes.at(plane, row) + left);
    clear_to(planes.at(plane, height));
  }
}

// Each thread's planes. An odd number of vectors in each spreads them over the cache, and one to
// spare lets a load start at any lane.
class PlaneBuffer {
 public:
  void reserve(Arena& arena, int threads, Index planes, Index rows, Index pitch, Index unit) {
    shape_ = {nullptr, (rows * pitch + kLanes) | kLanes, pitch, unit};
    data_.reserve(arena, threads, planes * shape_.stride);
  }
  Planes mine() const { return mine(shape_.pitch); }
  Planes mine(Index pitch) const { return {data_.mine(), shape_.stride, pitch, shape_.unit}; }
  Index stride() const { return shape_.stride; }
  Index pitch() const { return shape_.pitch; }

 private:
  PerThread<float> data_;
  Planes shape_{};
};

// One tile of a bundle of slots. Tiles are numbered by image, and then by their place in it.
struct WorkUnit {
  Index image, place;
  Range slots;
};

// The base of both grouped passes. It holds the filters and the padded tile of x.
class GroupedPass {
 protected:
  GroupedPass(const Grouped& args, Index outputs, Index height, Index width)
      : conv_(args),
        inputs_(args.weight[0].channels),
        outputs_(outputs / args.groups),
        planes_(outputs_ * args.branches),
        taps_(args.weight[0].height * args.weight[0].width),
        filter_size_((inputs_ * taps_ + 1) * kLanes),
        by_columns_(args.span == 1),
        unit_(by_columns_ ? 1 : kLanes),
        fold_(unit_ / args.span),
        slots_(ceil_div(args.groups, args.span)),
        together_(by_columns_ ? args.bundle : 1),
        down_(ceil_div(height, args.rows.step)),
        across_(ceil_div(width, args.columns.step)),
        splits_(by_columns_ && args.columns.stride == 2),
        margin_(by_columns_ ? -args.columns.padding & (kLanes - 1) : 0),
        spacing_(args.rows) {}

  // As Arena::build, and reports the size.
  template <class LayOut>
  static void build(const Grouped& args, LayOut&& lay_out) {
    Arena::build([&](Arena& arena) {
      const auto start = std::uintptr_t(arena.take<char>(0));
      lay_out(arena);
      *args.workspace_bytes = std::uintptr_t(arena.take<char>(0)) - start;
    });
  }

  // For tiles of up to this many outputs.
  void reserve(Arena& arena, Index rows, Index columns) {
    const int threads = conv_.threads;
    const Index height = x_rows({0, rows}).size(), width = x_columns({0, columns}).size();
    const Index pitch =
        splits_ ? round_up(margin_ + width + 2 * kLanes, 2 * kLanes) : pitch_for(margin_ + width);
    x_.reserve(arena, threads, together_ * inputs_, height, pitch, unit_);
    split_x_.reserve(arena, threads, splits_ * together_ * inputs_, height, pitch, unit_);
    filters_.reserve(arena, threads, conv_.bundle * planes_ * filter_size_);
    lookahead_ = arena.take<Lookahead>(threads);
    window_ = arena.take<Offset>(inputs_ * conv_.weight[0].width);
    row_ = arena.take<Offset>(row_size_ = vectors_in(columns));
  }

  // `output_step` leads from one vector of a row of outputs to the next.
  void fill_tables(Index output_step = kLanes) const {
    const Index width = conv_.weight[0].width;
    for (Index i = 0; i < inputs_ * width; ++i) {
      const Index input = i / width, column = margin_ + i % width * conv_.columns.dilation;
      const Index offset = splits_ ? column % 2 * x_.pitch() / 2 + column / 2 : column * unit_;
      window_[i] = {input * x_.stride() + offset, (input * taps_ + i % width) * kLanes};
    }
    const Index step = kLanes * (by_columns_ ? 1 : conv_.columns.stride);
    for (Index i = 0; i < row_size_; ++i) row_[i] = {i * step, i * output_step};
  }

  Index vectors_in(Index columns) const { return ceil_div(columns * unit_, kLanes); }

  // With room for a vector that starts at the last column, or else spread over the cache.
  Index pitch_for(Index columns) const {
    return kLanes * (by_columns_ ? vectors_in(columns + kLanes - 1) : columns | 1);
  }

  Range x_rows(Range rows) const { return inputs_of(conv_.rows, conv_.weight[0].height, rows); }
  Range x_columns(Range columns) const {
    return inputs_of(conv_.columns, conv_.weight[0].width, columns);
  }
  Range groups_of(Range slots) const {
    return {slots.first * conv_.span, min(slots.end * conv_.span, conv_.groups)};
  }
  Box inputs_for(const Box& box) const {
    return {box.image, box.groups, x_rows(box.rows).within({0, conv_.x.height}),
            x_columns(box.columns).within({0, conv_.x.width})};
  }

  // Calls run(part, work, next work) for this thread's share, and finish(part, slots) after each
  // run of tiles.
  template <class Run, class Finish>
  void share_out(Run&& run, Finish&& finish) const {
    const Index bundles = ceil_div(slots_, conv_.bundle), parts = conv_.parts;
    const Index places = down_ * across_, tiles = places * ceil_div(conv_.x.count, fold_);
    const auto first_work = [&](Index item) {
      const Index tile = tiles * (item / bundles) / parts, first = item % bundles * conv_.bundle;
      return WorkUnit{tile / places, tile % places, {first, min(first + conv_.bundle, slots_)}};
    };
    for (const Index item : MyShare(parts * bundles)) {
      const Index part = item / bundles;
      WorkUnit next = first_work(item);
      const Range slots = next.slots;
      for (Index i = 0; i < slots.size(); ++i) read_filters(slots.first + i, filters(i));
      for (Index left = tiles * (part + 1) / parts - tiles * part / parts; left--;) {
        const WorkUnit work = next;
        if (++next.place == places) next.place = 0, ++next.image;
        if (!left) next = first_work((item + 1) % (parts * bundles));
        run(part, work, next);
      }
      finish(part, slots);
    }
  }

  // Calls run(slots, slots before them) for those of a bundle that are copied together.
  template <class Run>
  void each_copy(Range slots, Run&& run) const {
    for (Index first = slots.first; first < slots.end; first += together_)
      run(Range{first, min(first + together_, slots.end)}, first - slots.first);
  }

  // For each output and branch: the taps of each input, then the bias.
  float* filters(Index slot) const { return filters_.mine() + slot * planes_ * filter_size_; }

  // Calls visit(array, box, planes) for each input's taps and for the biases, of each branch.
  template <class T, class Copy>
  void each_filter(const Images<T> (&weights)[2], const Images<T> (&biases)[2], Range groups,
                   float* filters, Copy&& visit) const {
    for (Index branch = 0; branch < conv_.branches; ++branch) {
      for (Index input = 0; input <= inputs_; ++input) {
        Images<T> array = (input < inputs_ ? weights : biases)[branch];
        std::swap(array.image_stride, array.channel_stride);
        array.streamed = false;
        visit(array, Box{input % inputs_, groups, {0, array.height}, {0, array.width}},
              Planes{filters + branch * filter_size_ + input * taps_ * kLanes,
                     conv_.branches * filter_size_, array.width * kLanes, kLanes});
      }
    }
  }

  // The padding is kept from tile to tile of one place.
  void clear_padding(Range rows, Range columns) const {
    const Box inputs = inputs_for({0, {}, rows, columns});
    const Range all_rows = x_rows(rows);
    clear_around(x_.mine(), together_ * inputs_, all_rows.size(),
                 inputs.columns.size() && inputs.rows.size() ? shifted(inputs.rows, -all_rows.first)
                                                             : Range{},
                 shifted(inputs.columns, margin_ - x_columns(columns).first));
  }

  // Calls visit(box, planes) for each of the images that lie side by side. The first may overwrite
  // the others' lanes, which leaves zeros in those that no image has.
  template <class Copy>
  void each_image(Box box, Planes planes, Copy&& visit) const {
    const Index end = min((box.image + 1) * fold_, conv_.x.count);
    for (box.image *= fold_; box.image < end; ++box.image) {
      visit(box, planes);
      planes.data += conv_.span, planes.lanes = int(conv_.span);
    }
  }

  void read(const Images<const float>& images, Index members, const Box& box,
            const Planes& planes) const {
    each_image(box, planes,
               [&](const Box& one, const Planes& to) { read_box(images, members, one, to); });
  }

  // Whether sums can go straight to this array, since it is made of whole vectors.
  bool takes_sums(const Images<float>& images, Index members) const {
    if (images.bfloat16 || conv_.addend.data || will_stream(images, members, by_columns_))
      return false;
    if (by_columns_) return images.column_stride == 1 && images.width % kLanes == 0 && across_ == 1;
    return members == 1 && images.channel_stride == 1 && fold_ == 1 &&
           images.channels % kLanes == 0;
  }
  Index vector_step(const Images<float>& images) const {
    return by_columns_ ? kLanes : images.column_stride;
  }

  // What these outputs read.
  Planes read_x(const Box& outputs) const {
    const Box box = inputs_for(outputs);
    const Range rows = x_rows(outputs.rows), columns = x_columns(outputs.columns);
    const Planes x = x_.mine();
    read(conv_.x, inputs_, box,
         x.from(0, box.rows.first - rows.first, margin_ + box.columns.first - columns.first));
    if (!splits_) return x;
    split_columns(x, split_x_.mine(), box.groups.size() * inputs_, rows.size());
    return split_x_.mine();
  }

  // An array too small to be streamed is probably in cache.
  void prefetch_later(const Images<const float>& images, Index members, const Box& box) const {
    if (!images.streamed) return;
    each_image(box, x_.mine(), [&](const Box& one, const Planes&) {
      prefetch_box(images, members, one, lookahead());
    });
  }

  // What is written past the caches is not read first.
  void prefetch_later(const Images<float>& images, Index members, const Box& box) const {
    if (will_stream(images, members, by_columns_) && fold_ == 1) return;
    Images<const float> old = read_only(images);
    old.streamed = images.streamed;
    prefetch_later(old, members, box);
  }

  Index multiplications(const Box& outputs, Range slots) const {
    const Index vectors = slots.size() * outputs.rows.size() * vectors_in(outputs.columns.size());
    return vectors * planes_ * inputs_ * taps_;
  }

  // The taps, as offsets into x and into a filter.
  Grid window() const {
    const Images<const float>& weight = conv_.weight[0];
    return {window_, inputs_ * weight.width, weight.height,
            Offset{conv_.rows.dilation * x_.pitch(), weight.width * kLanes}, spacing_.taps};
  }

  // Outputs, as offsets into x and into planes of this pitch.
  Grid output_grid(Index rows, Index vectors, Index pitch) const {
    return {row_, vectors, rows, {conv_.rows.stride * x_.pitch(), pitch}, spacing_.outputs};
  }

  // Both branches of each output lie in neighbouring planes.
  void convolve(const Box& box, const float* x, const float* filters, const Planes& to) const {
    sum_products({.points = output_grid(box.rows.size(), vectors_in(box.columns.size()), to.pitch),
                  .terms = window(),
                  .source = x,
                  .factors = filters,
                  .results = to.data,
                  .planes = planes_,
                  .factor_stride = filter_size_,
                  .result_stride = to.stride,
                  .starts = filters + filter_size_ - kLanes},
                 lookahead());
  }

  // Adds the addend, if there is one, by way of `spare`.
  void write_sum(const Images<float>& images, Index members, const Box& box, const Planes& sums,
                 const PlaneBuffer& spare) const {
    if (conv_.addend.data) {
      const Planes addend = spare.mine(vectors_in(box.columns.size()) * kLanes);
      read(conv_.addend, members, box, addend);
      for (Index plane = 0; plane < ceil_div(box.groups.size(), conv_.span) * members; ++plane) {
        for (Index row = 0; row < box.rows.size(); ++row) {
          float *const to = sums.at(plane, row), *const from = addend.at(plane, row);
          for (Index j = 0; j < addend.pitch; j += kLanes)
            store(to + j, load(to + j) + load(from + j));
        }
      }
    }
    each_image(box, sums,
               [&](const Box& one, const Planes& from) { write_box(images, members, one, from); });
  }

  Lookahead& lookahead() const { return lookahead_[thread_number()]; }
  bool is_plain() const { return conv_.branches == 1 && conv_.gate == Gate::kNone; }

  const Grouped& conv_;
  // Of one group. A filter's size is in floats.
  const Index inputs_, outputs_, planes_, taps_, filter_size_;
  const bool by_columns_;
  const Index unit_, fold_, slots_, together_, down_, across_;
  const bool splits_;
  const Index margin_;  // left of x's padding, so that its first column starts a vector
  const Spacing spacing_;

 private:
  void read_filters(Index slot, float* filters) const {
    each_filter(conv_.weight, conv_.bias, groups_of({slot, slot + 1}), filters,
                [&](const Images<const float>& array, const Box& box, const Planes& to) {
                  if (array.data) return read_box(array, outputs_, box, to);
                  for (Index output = 0; output < outputs_; ++output) store(to.at(output), Vec{});
                });
    for (Index i = 0; conv_.span < kLanes && i < planes_ * filter_size_; i += kLanes)
      store(filters + i, repeated(load(filters + i), int(conv_.span)));
  }

  PlaneBuffer x_, split_x_;
  PerThread<float> filters_;
  Offset *window_ = nullptr, *row_ = nullptr;
  Index row_size_ = 0;
  Lookahead* lookahead_ = nullptr;
};

}  // namespace bconv::BCONV_ISA::grouped
