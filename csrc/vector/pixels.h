// Runs of pixels as vectors of channels, whatever the array's strides and type. Whole vectors of
// channels-last floats are used in place; anything else goes through a small buffer.
#pragma once

#include "simd.h"

namespace bconv::BCONV_ISA {

// One thread takes 32 channels at a time: whole cache lines, and scratch that fits L2.
constexpr Index kGroupVectors = 32 / kLanes, kGroupPlanes = 2 * kGroupVectors;

// One row of one plane, in a kernel's own memory.
struct Line {
  Vec* data;
  Index stride;
  Vec& operator[](Index column) const { return data[stride * column]; }
};

// Consecutive pixels of one row, for one vector of channels.
struct Run {
  Index image, vector, row, column, length;

  Run part(Index first, Index count) const { return {image, vector, row, column + first, count}; }
};

constexpr Index kLongestRun = round_up(kLargestTransform, kLanes);
using Staging = Vec[kLongestRun];

// Hardware prefetchers lose track of a stream that pauses for a transform after every row, so each
// pixel asks for the one this far below it. Past the last row that is the next image.
constexpr Index kRowsAhead = 2;

inline Images<const float> read_only(const Images<float>& a) {
  return {a.data,         a.count,          a.channels,   a.height,        a.width,
          a.image_stride, a.channel_stride, a.row_stride, a.column_stride, a.bfloat16};
}

BCONV_INLINE int lanes_in_use(Index channels, Index vector) {
  return int(min(kLanes, channels - vector * kLanes));
}

template <class T>
BCONV_INLINE T* start_of(const Images<T>& images, const Run& run) {
  const Index offset = run.image * images.image_stride + run.row * images.row_stride +
                       run.vector * kLanes * images.channel_stride +
                       run.column * images.column_stride;
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(images.data) +
                              offset * element_bytes(images));
}

template <class T>
BCONV_INLINE bool usable_in_place(const Images<T>& images, const Run& run) {
  return images.channel_stride == 1 && !images.bfloat16 &&
         (run.vector + 1) * kLanes <= images.channels;
}

// To and from `pixels[run.length]`. Lanes past the last channel are read as zeros.
void gather_pixels(const Images<const float>& images, const Run& run, Vec* pixels);
void scatter_pixels(const Images<float>& images, const Run& run, const Vec* pixels);

// Reads a run of at most kLongestRun pixels.
class PixelReader {
 public:
  BCONV_INLINE PixelReader(const Images<const float>& images, const Run& run, Staging& staging) {
    if (usable_in_place(images, run)) {
      data_ = start_of(images, run);
      stride_ = images.column_stride;
      ahead_ = kRowsAhead * images.row_stride;
    } else {
      gather_pixels(images, run, staging);
      data_ = reinterpret_cast<const float*>(staging);
    }
  }

  BCONV_INLINE Vec operator[](Index i) const {
    prefetch(data_ + i * stride_ + ahead_);
    return load(data_ + i * stride_);
  }

 private:
  const float* data_;
  Index stride_ = kLanes, ahead_ = 0;
};

// Calls visit(part, pixels before it) for parts of the run that a buffer can hold.
template <class Visit>
BCONV_INLINE void in_parts(const Run& run, Visit&& visit) {
  for (Index done = 0; done < run.length; done += kLongestRun) {
    visit(run.part(done, min(kLongestRun, run.length - done)), done);
  }
}

// Calls use(i, pixel) along the run.
template <class Use>
BCONV_INLINE void read_pixels(const Images<const float>& images, const Run& run, Use&& use) {
  in_parts(run, [&](const Run part, Index done) BCONV_INLINE_LAMBDA {
    Staging staging;
    const PixelReader pixels(images, part, staging);
    for (Index i = 0, length = part.length; i < length; ++i) use(done + i, pixels[i]);
  });
}

// Stores make(i) along the run.
template <class Make>
BCONV_INLINE void write_pixels(const Images<float>& images, const Run& run, Make&& make) {
  if (!usable_in_place(images, run)) {
    return in_parts(run, [&](const Run part, Index done) BCONV_INLINE_LAMBDA {
      Staging staging;
      for (Index i = 0; i < part.length; ++i) staging[i] = make(done + i);
      scatter_pixels(images, part, staging);
    });
  }
  float* const to = start_of(images, run);
  const Index stride = images.column_stride, length = run.length;
  if (kCanStream && images.streamed &&
      (std::uintptr_t(to) | stride * sizeof(float)) % kCacheLine == 0) {
    for (Index i = 0; i < length; ++i) stream(to + i * stride, make(i));
    return;
  }
  const Index ahead = kRowsAhead * images.row_stride;
  for (Index i = 0; i < length; ++i) {
    prefetch(to + i * stride + ahead);
    store(to + i * stride, make(i));
  }
}

// Stores make(i), plus the same pixel of `addend` if that is given. At most kLongestRun pixels.
template <class Make>
BCONV_INLINE void write_sum(const Images<float>& images, const Images<const float>& addend,
                            const Run& run, Make&& make) {
  if (!addend.data) return write_pixels(images, run, make);
  Staging staging;
  const PixelReader added(addend, run, staging);
  write_pixels(images, run, [&](Index i) BCONV_INLINE_LAMBDA { return make(i) + added[i]; });
}

}  // namespace bconv::BCONV_ISA
