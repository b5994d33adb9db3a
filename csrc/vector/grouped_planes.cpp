#include "grouped_planes.h"

#include "bfloat16.h"

namespace bconv::BCONV_ISA::grouped {
namespace {

// A smaller result is written faster into the last level of the cache.
constexpr Index kStreamedBytes = 12 << 20;

// Of Count vectors taken as one list: `Splits` gives every Count-th value from the Result-th on,
// and its opposite undoes that.
template <int Count, bool Splits, int Result, int Source = 1, int... Lane>
BCONV_INLINE Vec regrouped(const Vec (&from)[Count], Vec so_far,
                           std::integer_sequence<int, Lane...> lanes) {
  constexpr auto choice = [](int lane) {
    const int merged = Result * kLanes + lane;
    const int place = Splits ? lane * Count + Result : merged % Count * kLanes + merged / Count;
    if (place / kLanes == Source) return kLanes + place % kLanes;
    return Source == 1 && place < kLanes ? place : lane;
  };
#if defined(__clang__)
  so_far = __builtin_shufflevector(so_far, from[Source], choice(Lane)...);
#else
  so_far = __builtin_shuffle(so_far, from[Source], IntVec{choice(Lane)...});
#endif
  if constexpr (Source + 1 < Count)
    return regrouped<Count, Splits, Result, Source + 1>(from, so_far, lanes);
  return so_far;
}

template <bool Splits, int Result, int Count>
BCONV_INLINE Vec regrouped(const Vec (&from)[Count]) {
  if constexpr (Count == 1) {
    return from[0];
  } else {
    return regrouped<Count, Splits, Result>(from, from[0],
                                            std::make_integer_sequence<int, kLanes>{});
  }
}

// Rows of vectors. Strides are in elements.
struct Walk {
  int lanes, room;  // in the array, and in the planes
  Index length, rows;
  Index across, along, down;  // in the array: to the next lane, vector and row
  Index step, pitch;          // in the planes: to the next vector and row
};

template <class Element>
BCONV_INLINE bool can_stream(Element* array, Index strides) {
  return kCanStream && std::is_same_v<Element, float> &&
         (std::uintptr_t(array) | strides * sizeof(float)) % kCacheLine == 0;
}

template <class Element>
BCONV_INLINE void put(Element* to, Vec value, int lanes, bool streams = false) {
  if constexpr (std::is_same_v<Element, float>) {
    if (streams) return stream(to, value);
    // Only AVX-512 has a fast store for any number of lanes. These are an image's share.
    if (kLanes == 8 && lanes == 4) return void(std::memcpy(to, &value, 4 * sizeof(float)));
    if (kLanes <= 8 && lanes == 2) return void(std::memcpy(to, &value, 2 * sizeof(float)));
  }
  store(to, value, lanes);
}

// The copies go to the planes if the array is const, and else from them.

// A vector's Members channels of each group are adjacent, and go to planes `stride` apart.
template <int Members, bool Full, class Element>
void copy_pixels(Element* array, float* planes, Index stride, const Walk walk, bool streamed) {
  int lanes[Members];
  const int room = Full ? kLanes : walk.room;
  unroll<Members>([&](int i) BCONV_INLINE_LAMBDA {
    lanes[i] = Full ? kLanes : int(max(0, min(kLanes, walk.lanes * Members - i * kLanes)));
  });
  const bool streams = Full && streamed && can_stream(array, walk.along | walk.down);
  for (Index row = 0; row < walk.rows; ++row) {
    Element* there = array + row * walk.down;
    float* here = planes + row * walk.pitch;
    for (Index j = 0; j < walk.length; ++j, there += walk.along, here += walk.step) {
      Vec values[Members];
      if constexpr (std::is_const_v<Element>) {
        unroll<Members>(
            [&](int i) BCONV_INLINE_LAMBDA { values[i] = load(there + i * kLanes, lanes[i]); });
        unroll<Members>([&](auto i) BCONV_INLINE_LAMBDA {
          put(here + i * stride, regrouped<true, i>(values), room);
        });
      } else {
        unroll<Members>([&](int i) BCONV_INLINE_LAMBDA { values[i] = load(here + i * stride); });
        unroll<Members>([&](auto i) BCONV_INLINE_LAMBDA {
          put(there + i * kLanes, regrouped<false, i>(values), lanes[i], streams);
        });
      }
    }
  }
}

template <int Members, class Element>
void copy_adjacent(Element* array, float* planes, Index stride, const Walk& walk, bool streamed) {
  if (walk.lanes == kLanes)
    return copy_pixels<Members, true>(array, planes, stride, walk, streamed);
  copy_pixels<Members, false>(array, planes, stride, walk, streamed);
}

template <class Element>
BCONV_INLINE void copy_row(Element* array, float* plane, Index length, bool streamed) {
  const Index whole = length / kLanes * kLanes;
  const int rest = int(length - whole);
  if constexpr (std::is_const_v<Element>) {
    for (Index j = 0; j < whole; j += kLanes) store(plane + j, load(array + j, kLanes));
    if (rest) store(plane + whole, load(array + whole, rest));
  } else {
    const bool streams = streamed && can_stream(array, length);
    for (Index j = 0; j < whole; j += kLanes) put(array + j, load(plane + j), kLanes, streams);
    if (rest && whole) {
      store(array + length - kLanes, load(plane + length - kLanes), kLanes);
    } else if (rest) {
      store(array, load(plane), rest);
    }
  }
}

// The vectors, not their lanes, are adjacent. Rows without gaps share squares.
template <bool Full, class Element>
void copy_squares(Element* array, float* planes, const Walk walk) {
  const int lanes = Full ? kLanes : walk.lanes, room = Full ? kLanes : walk.room;
  const Index joined = walk.down == walk.length ? walk.rows : 1, length = joined * walk.length;
  const Index gap = walk.pitch - walk.length * walk.step;
  for (Index row = 0; row < walk.rows; row += joined) {
    float* here = planes + row * walk.pitch;
    Index left = walk.length;
    for (Index done = 0; done < length; done += kLanes) {
      const int count = int(min(kLanes, length - done));
      Vec square[kLanes] = {};
      const auto each_vector = [&](auto&& visit) BCONV_INLINE_LAMBDA {
        unroll<kLanes>([&](int j) BCONV_INLINE_LAMBDA {
          if (j >= count) return;
          visit(here, square[j]);
          here += walk.step;
          if (--left == 0) here += gap, left = walk.length;
        });
      };
      const auto each_lane = [&](auto&& visit) BCONV_INLINE_LAMBDA {
        Element* there = array + row * walk.down + done;
        unroll<kLanes>([&](int lane) BCONV_INLINE_LAMBDA {
          if (lane < lanes) visit(there, square[lane]);
          there += walk.across;
        });
      };
      if constexpr (std::is_const_v<Element>) {
        each_lane([&](Element* from, Vec& to) BCONV_INLINE_LAMBDA { to = load(from, count); });
        transpose(square);
        each_vector([&](float* to, Vec& from) BCONV_INLINE_LAMBDA { put(to, from, room); });
      } else {
        each_vector([](float* from, Vec& to) BCONV_INLINE_LAMBDA { to = load(from); });
        transpose(square);
        each_lane([&](Element* to, Vec& from) BCONV_INLINE_LAMBDA { store(to, from, count); });
      }
    }
  }
}

template <class Element>
void copy_transposed(Element* array, float* planes, const Walk& walk) {
  if (walk.lanes == kLanes) return copy_squares<true>(array, planes, walk);
  copy_squares<false>(array, planes, walk);
}

template <class Element>
void copy_scattered(Element* array, float* planes, const Walk walk) {
  for (Index row = 0; row < walk.rows; ++row) {
    for (Index j = 0; j < walk.length; ++j) {
      Element* const there = array + row * walk.down + j * walk.along;
      float* const here = planes + row * walk.pitch + j * walk.step;
      if constexpr (std::is_const_v<Element>) {
        // An expanded gradient, as that of a sum, repeats its values.
        put(here, lane_numbers() < walk.lanes ? widen(*there) - Vec{} : Vec{}, walk.room);
        for (int lane = 1; lane < walk.lanes && walk.across; ++lane)
          here[lane] = widen(there[lane * walk.across]);
      } else {
        Element values[kLanes];
        store(values, load(here), kLanes);
        for (int lane = 0; lane < walk.lanes; ++lane) there[lane * walk.across] = values[lane];
      }
    }
  }
}

template <class Element>
void copy_vectors(Element* array, float* planes, const Walk& walk, bool streamed) {
  if (walk.across == 1) return copy_adjacent<1>(array, planes, 0, walk, streamed);
  if (walk.along == 1 && walk.across) return copy_transposed(array, planes, walk);
  copy_scattered(array, planes, walk);
}

template <class Element, class T>
void copy_by_groups(Element* array, const Images<T>& images, Index members, const Box& box,
                    const Planes& planes) {
  const Walk walk{int(box.groups.size()),
                  planes.lanes,
                  box.columns.size(),
                  box.rows.size(),
                  members * images.channel_stride,
                  images.column_stride,
                  images.row_stride,
                  kLanes,
                  planes.pitch};
  if (members == 1 || images.channel_stride != 1) {
    for (Index i = 0; i < members; ++i)
      copy_vectors(array + i * images.channel_stride, planes.at(i), walk, images.streamed);
  } else if (members <= 4) {
    unroll<3>([&](auto i) BCONV_INLINE_LAMBDA {
      if (members == i + 2)
        copy_adjacent<i + 2>(array, planes.data, planes.stride, walk, images.streamed);
    });
  } else {
    const Walk pixels{walk.lanes, walk.room,  members,       walk.length, members,
                      1,          walk.along, planes.stride, kLanes};
    for (Index row = 0; row < walk.rows; ++row)
      copy_transposed(array + row * walk.down, planes.at(0, row), pixels);
  }
}

template <class Element, class T>
void copy_by_columns(Element* array, const Images<T>& images, Index members, const Box& box,
                     const Planes& planes) {
  const Index channels = box.groups.size() * members, rows = box.rows.size();
  const Index width = box.columns.size(), down = images.row_stride, pitch = planes.pitch;
  if (images.column_stride == 1) {
    const bool streamed = images.streamed;
    for (Index i = 0; i < channels; ++i) {
      Element* const there = array + i * images.channel_stride;
      float* const here = planes.at(i);
      for (Index row = 0; row < rows; ++row)
        copy_row(there + row * down, here + row * pitch, width, streamed);
    }
    return;
  }
  for (Index done = 0; done < width; done += kLanes) {
    const Walk walk{
        int(min(kLanes, width - done)), kLanes, channels,      rows, images.column_stride,
        images.channel_stride,          down,   planes.stride, pitch};
    copy_vectors(array + done * walk.across, planes.at(0, 0, done), walk, false);
  }
}

template <class T>
Index start_of(const Images<T>& images, Index members, const Box& box) {
  return box.image * images.image_stride + box.groups.first * members * images.channel_stride +
         box.rows.first * images.row_stride + box.columns.first * images.column_stride;
}

template <class Half, class T>
void copy_box(const Images<T>& images, Index members, const Box& box, const Planes& planes) {
  if (!box.rows.size() || !box.columns.size()) return;
  const auto copy = [&](auto* array) {
    array += start_of(images, members, box);
    if (planes.unit == 1) return copy_by_columns(array, images, members, box, planes);
    copy_by_groups(array, images, members, box, planes);
  };
  images.bfloat16 ? copy(reinterpret_cast<Half*>(images.data)) : copy(images.data);
}

}  // namespace

void read_box(const Images<const float>& images, Index members, const Box& box, const Planes& to) {
  copy_box<const Bfloat16>(images, members, box, to);
}

void write_box(const Images<float>& images, Index members, const Box& box, const Planes& from) {
  Images<float> array = images;
  array.streamed = will_stream(images, members, from.unit == 1);
  copy_box<Bfloat16>(array, members, box, from);
}

Planes in_place(const Images<float>& images, Index members, const Box& box) {
  return {images.data + start_of(images, members, box), images.channel_stride, images.row_stride,
          images.column_stride};
}

bool will_stream(const Images<float>& images, Index members, bool by_columns) {
  const Index bytes = images.count * images.channels * images.height * images.width * sizeof(float);
  if (!images.streamed || images.bfloat16 || bytes < kStreamedBytes) return false;
  if (by_columns) return images.column_stride == 1 && can_stream(images.data, images.width);
  return images.channel_stride == 1 && members <= 4 &&
         can_stream(images.data, images.channels / members);
}

void prefetch_box(const Images<const float>& images, Index members, const Box& box,
                  Lookahead& lookahead) {
  const Index bytes = element_bytes(images), channels = box.groups.size() * members;
  Index rows = box.rows.size(), width = box.columns.size();
  if (!images.data || !rows || !width) return;
  if (images.row_stride == width * images.column_stride) width *= std::exchange(rows, 1);
  const char* first =
      reinterpret_cast<const char*>(images.data) + start_of(images, members, box) * bytes;
  for (; rows > 0; --rows, first += images.row_stride * bytes) {
    if (images.channel_stride == 1) {
      lookahead.add(first, channels * bytes, width, images.column_stride * bytes);
    } else if (images.column_stride == 1) {
      lookahead.add(first, width * bytes, channels, images.channel_stride * bytes);
    }
  }
}

void split_columns(const Planes& from, const Planes& to, Index planes, Index rows) {
  const Index half = from.pitch / 2;
  for (Index plane = 0; plane < planes; ++plane) {
    for (Index row = 0; row < rows; ++row) {
      const float* const both = from.at(plane, row);
      float* const evens = to.at(plane, row);
      for (Index j = 0; j < half; j += kLanes) {
        const Vec pair[] = {load(both + 2 * j), load(both + 2 * j + kLanes)};
        store(evens + j, regrouped<true, 0>(pair));
        store(evens + half + j, regrouped<true, 1>(pair));
      }
    }
  }
}

void merge_columns(const Planes& both, Index planes, Index rows) {
  for (Index plane = 0; plane < planes; ++plane) {
    for (float *next = both.at(plane), *end = both.at(plane, rows); next < end;
         next += 2 * kLanes) {
      const Vec pair[] = {load(next), load(next + kLanes)};
      store(next, regrouped<false, 0>(pair));
      store(next + kLanes, regrouped<false, 1>(pair));
    }
  }
}

}  // namespace bconv::BCONV_ISA::grouped
