#include "grouped_planes.h"

#include <initializer_list>

namespace bconv::BCONV_ISA::grouped {
namespace {

constexpr Index kStaged = 64;

// Keeps the lanes of `rest` that are not `chosen`.
BCONV_INLINE Vec permute(Vec value, IntVec lanes, IntVec chosen, Vec rest) {
#if defined(__AVX512F__)
  return _mm512_mask_permutexvar_ps(rest, lane_bits(chosen), __m512i(lanes), value);
#elif defined(__AVX2__)
  return chosen ? _mm256_permutevar8x32_ps(value, __m256i(lanes)) : rest;
#else
  return chosen ? Vec{value[lanes[0]], value[lanes[1]], value[lanes[2]], value[lanes[3]]} : rest;
#endif
}

// One channel of each group.
template <class T>
Images<T> member_of(Images<T> images, Index member, Index members) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  const Index offset = member * images.channel_stride * element_bytes(images);
  images.data = reinterpret_cast<T*>(reinterpret_cast<Byte*>(images.data) + offset);
  images.channels /= members;
  images.channel_stride *= members;
  return images;
}

// With the channels first, short rows would leave much of each transposed square empty.
template <class T>
bool is_one_run(const Images<T>& images, const Region& region) {
  return images.channel_stride != 1 && region.columns.size() % kLanes &&
         images.row_stride == region.columns.size() * images.column_stride;
}

// A run alone, as an array of one row. The passes look further ahead than pixels.h would.
template <class T>
BCONV_INLINE Images<T> only(Images<T> images, Run& run) {
  images.data = start_of(images, run);
  images.channels -= run.vector * kLanes;
  images.row_stride = 0;
  run = {0, 0, 0, 0, run.length};
  return images;
}

void get(const Images<const float>& images, Run run, Vec* pixels) {
  const Images<const float> row = only(images, run);
  if (!usable_in_place(row, run)) return gather_pixels(row, run, pixels);
  for (Index j = 0; j < run.length; ++j) pixels[j] = load(row.data + j * row.column_stride);
}

void put(const Images<float>& images, Run run, const Vec* pixels) {
  const Images<float> row = only(images, run);
  if (!usable_in_place(row, run)) return scatter_pixels(row, run, pixels);
  write_pixels(row, run, [=](Index j) { return pixels[j]; });
}

// Whether folded images are simply more channels.
template <class T>
bool are_adjacent(const Images<T>& images) {
  return images.image_stride == images.channels * images.channel_stride;
}

template <class T>
Images<T> folded(Images<T> images, Index fold) {
  images.channels *= fold;
  images.image_stride *= fold;
  return images;
}

Run row_of(const Region& region, Index row) {
  return {region.image, region.vector, region.rows.first + row, region.columns.first,
          region.columns.size()};
}

// Calls copy(slot in the planes, slot in the staging buffer, count) for each piece of a row among
// these pixels of a region.
template <class Copy>
BCONV_INLINE void in_rows(Index first, Index count, Index width, Index pitch, Copy&& copy) {
  Index row = first / width, column = first % width;
  for (Index done = 0; done < count; ++row, column = 0) {
    const Index length = min(width - column, count - done);
    copy(row * pitch + column, done, length);
    done += length;
  }
}

}  // namespace

void PlaneCopier::reserve(Arena& arena, int threads) {
  to_planes_ = arena.take<Shuffle>(members_);
  to_channels_ = arena.take<Shuffle>(members_);
  for (auto* staging : {&rows_, &image_, &channels_})
    staging->reserve(arena, threads, members_ * kStaged);
}

void PlaneCopier::fill_tables() const {
  for (Index number = 0; number < members_; ++number) {
    Shuffle &plane = to_planes_[number], &channels = to_channels_[number];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int of_plane = int(lane * members_ + number), channel = int(number * kLanes + lane);
      plane.source[lane] = of_plane / kLanes;
      plane.lane[lane] = of_plane % kLanes;
      plane.distinct_sources[lane] = members_ <= kLanes ? lane : of_plane / kLanes;
      channels.source[lane] = channels.distinct_sources[lane] = channel % int(members_);
      channels.lane[lane] = channel / int(members_);
    }
  }
}

void PlaneCopier::shuffle(const Shuffle& how, const Vec* from, Index stride, Vec* to,
                          Index length) const {
  const IntVec sources = how.source, lanes = how.lane;
  const auto some = [&]<int Count>(Index first) BCONV_INLINE_LAMBDA {
    Vec results[Count] = {};
    for (Index step = 0, steps = min(members_, kLanes); step < steps; ++step) {
      const int source = how.distinct_sources[step];
      const Vec* pixels = from + source * stride + first;
      unroll<Count>([&](int i) BCONV_INLINE_LAMBDA {
        results[i] = permute(pixels[i], lanes, sources == source, results[i]);
      });
    }
    unroll<Count>([&](int i) BCONV_INLINE_LAMBDA { to[first + i] = results[i]; });
  };
  Index done = 0;
  for (; done + 7 <= length; done += 7) some.operator()<7>(done);
  for (; done < length; ++done) some.operator()<1>(done);
}

void PlaneCopier::read_image(const Images<const float>& images, const Run& run, Vec* to,
                             Index stride) const {
  if (members_ == 1) return get(images, run, to);
  if (images.channel_stride != 1) {
    for (Index i = 0; i < members_; ++i) get(member_of(images, i, members_), run, to + i * stride);
    return;
  }
  Vec* const staging = channels_.mine();
  for (Index done = 0; done < run.length; done += kStaged) {
    Run part = run.part(done, min(kStaged, run.length - done));
    for (Index i = 0; i < members_; ++i) {
      part.vector = run.vector * members_ + i;
      if (part.vector * kLanes < images.channels) {
        get(images, part, staging + i * kStaged);
      } else {
        std::memset(staging + i * kStaged, 0, part.length * sizeof(Vec));
      }
    }
    for (Index i = 0; i < members_; ++i)
      shuffle(to_planes_[i], staging, kStaged, to + i * stride + done, part.length);
  }
}

void PlaneCopier::write_image(const Images<float>& images, const Run& run, const Vec* from,
                              Index stride) const {
  if (members_ == 1) return put(images, run, from);
  if (images.channel_stride != 1) {
    for (Index i = 0; i < members_; ++i)
      put(member_of(images, i, members_), run, from + i * stride);
    return;
  }
  Vec* const staging = channels_.mine();
  for (Index done = 0; done < run.length; done += kStaged) {
    Run part = run.part(done, min(kStaged, run.length - done));
    for (Index i = 0; i < members_; ++i) {
      part.vector = run.vector * members_ + i;
      if (part.vector * kLanes >= images.channels) break;
      shuffle(to_channels_[i], from + done, stride, staging, part.length);
      put(images, part, staging);
    }
  }
}

void PlaneCopier::read_run(const Images<const float>& images, const Run& run, Vec* to,
                           Index stride) const {
  if (fold_ == 1) return read_image(images, run, to, stride);
  if (are_adjacent(images)) return read_image(folded(images, fold_), run, to, stride);
  Vec* const staging = image_.mine();
  for (Index done = 0; done < run.length; done += kStaged) {
    Run part = run.part(done, min(kStaged, run.length - done));
    part.image *= fold_;
    read_image(images, part, to + done, stride);
    for (Index number = 1; number < fold_; ++number) {
      ++part.image;
      read_image(images, part, staging, kStaged);
      const IntVec lanes = lane_numbers() - int(number * images.channels / members_);
      for (Index i = 0; i < members_; ++i) {
        Vec *const ours = to + i * stride + done, *const theirs = staging + i * kStaged;
        for (Index j = 0; j < part.length; ++j)
          ours[j] = permute(theirs[j], lanes & (kLanes - 1), lanes >= 0, ours[j]);
      }
    }
  }
}

void PlaneCopier::write_run(const Images<float>& images, const Run& run, const Vec* from,
                            Index stride) const {
  if (fold_ == 1) return write_image(images, run, from, stride);
  if (are_adjacent(images)) return write_image(folded(images, fold_), run, from, stride);
  Vec* const staging = image_.mine();
  for (Index done = 0; done < run.length; done += kStaged) {
    Run part = run.part(done, min(kStaged, run.length - done));
    part.image *= fold_;
    write_image(images, part, from + done, stride);
    for (Index number = 1; number < fold_; ++number) {
      const IntVec lanes = lane_numbers() + int(number * images.channels / members_);
      for (Index i = 0; i < members_; ++i) {
        const Vec* const ours = from + i * stride + done;
        for (Index j = 0; j < part.length; ++j)
          staging[i * kStaged + j] = permute(ours[j], lanes & (kLanes - 1), lanes < kLanes, Vec{});
      }
      ++part.image;
      write_image(images, part, staging, kStaged);
    }
  }
}

void PlaneCopier::expect(const Images<const float>& images, const Region& region,
                         Lookahead& lookahead) const {
  const Index bytes = element_bytes(images), vector = region.vector * members_;
  const Index channels = min(members_ * kLanes, images.channels - vector * kLanes);
  Index rows = region.rows.size(), width = region.columns.size();
  // An array too small to be streamed is probably in cache.
  if (!images.streamed || !rows || !width) return;
  if (images.row_stride == width * images.column_stride) width *= std::exchange(rows, 1);
  for (Index image = region.image * fold_; image < (region.image + 1) * fold_; ++image) {
    for (Index row = region.rows.first; row < region.rows.first + rows; ++row) {
      const void* first = start_of(images, {image, vector, row, region.columns.first, width});
      if (images.channel_stride == 1) {
        lookahead.add(first, channels * bytes, width, images.column_stride * bytes);
      } else if (images.column_stride == 1) {
        lookahead.add(first, width * bytes, channels, images.channel_stride * bytes);
      }
    }
  }
}

void PlaneCopier::read(const Images<const float>& images, const Region& region, Planes to) const {
  const Index width = region.columns.size(), pixels = region.rows.size() * width;
  if (!pixels) return;
  if (!is_one_run(images, region)) {
    for (Index row = 0; row < region.rows.size(); ++row)
      read_run(images, row_of(region, row), to.at(0, row), to.plane_stride);
    return;
  }
  const Run start = row_of(region, 0);
  if (to.pitch == width) return read_run(images, start.part(0, pixels), to.data, to.plane_stride);
  Vec* const staging = rows_.mine();
  for (Index done = 0; done < pixels; done += kStaged) {
    const Index count = min(kStaged, pixels - done);
    read_run(images, start.part(done, count), staging, kStaged);
    in_rows(done, count, width, to.pitch, [&](Index slot, Index staged, Index length) {
      for (Index i = 0; i < members_; ++i)
        for (Index j = 0; j < length; ++j) to.at(i)[slot + j] = staging[i * kStaged + staged + j];
    });
  }
}

void PlaneCopier::write(const Images<float>& images, const Region& region, Planes from) const {
  const Index width = region.columns.size(), pixels = region.rows.size() * width;
  if (!pixels) return;
  if (from.pitch == width && is_one_run(images, region))
    return write_run(images, row_of(region, 0).part(0, pixels), from.data, from.plane_stride);
  for (Index row = 0; row < region.rows.size(); ++row)
    write_run(images, row_of(region, row), from.at(0, row), from.plane_stride);
}

}  // namespace bconv::BCONV_ISA::grouped
