// Cache lines that will be needed soon. A loop of arithmetic asks for a few at a time, so that they
// arrive while it runs; asked for all at once, they would stall it.
#pragma once

#include "simd.h"

namespace bconv::BCONV_ISA {

// A queue of cache lines to prefetch.
class Lookahead {
 public:
  void clear() { next_ = count_ = 0; }

  // Pieces of `bytes` each, `stride` bytes apart. What does not fit is dropped.
  void add(const void* first, Index bytes, Index pieces, Index stride) {
    if (stride == bytes) bytes *= std::exchange(pieces, 1);
    for (std::uintptr_t start = std::uintptr_t(first); pieces--; start += stride) {
      std::uintptr_t line = start & -kCacheLine;
      Index left = ((start + bytes - 1) & -kCacheLine) - line;
      for (; left >= 0; left -= kLines * kCacheLine, line += kLines * kCacheLine) {
        if (count_ == kCapacity) return;
        spans_[count_++] = {line, min(kCacheLine, left * 3 / 8)};
      }
    }
  }

  // Over this many multiplications.
  void spread(Index work) { pace_ = ceil_div(count_ << kFractionBits, max(1, work)); }

  BCONV_INLINE void advance(Index work) {
    const Index end = min(count_, next_ + 1 + (work * pace_ >> kFractionBits));
    for (Index i = next_; i < end; ++i) {
      const Span span = spans_[i];
      unroll<kLines>([&](int j) BCONV_INLINE_LAMBDA {
        prefetch(reinterpret_cast<const void*>(span.first + j * span.step));
      });
    }
    next_ = end;
  }

 private:
  static constexpr Index kLines = 4, kCapacity = 4096, kFractionBits = 16;

  // Up to kLines lines. Fewer have shorter steps, which meet some twice.
  struct Span {
    std::uintptr_t first;
    Index step;
  };

  Index next_, count_, pace_;
  Span spans_[kCapacity];
};

}  // namespace bconv::BCONV_ISA
