// Cache lines that will be needed soon. A loop of arithmetic asks for a few at a time, so that they
// arrive while it runs; asked for all at once, they would stall it.
#pragma once

#include "simd.h"

namespace bconv::BCONV_ISA {

class Lookahead {
 public:
  void clear() { next_ = count_ = 0; }

  // Pieces of `bytes` each, `stride` bytes apart. What does not fit is dropped.
  void add(const void* first, Index bytes, Index pieces, Index stride) {
    if (stride == bytes) bytes *= std::exchange(pieces, 1);
    const std::uintptr_t start = std::uintptr_t(first);
    const Index lines =
        ceil_div(bytes + (stride % kCacheLine ? kCacheLine / 2 : start % kCacheLine), kCacheLine);
    std::uintptr_t* to = lines_ + count_;
    pieces = min(pieces, (kCapacity - count_) / lines);
    if (lines == 1) {
      for (Index i = 0; i < pieces; ++i) to[i] = start + i * stride;
    } else {
      for (Index i = 0; i < pieces; ++i)
        for (Index j = 0; j < lines; ++j) *to++ = start + i * stride + j * kCacheLine;
    }
    count_ += pieces * lines;
  }

  // Over this many multiplications.
  void spread(Index work) { pace_ = ceil_div(count_ << kFractionBits, max(1, work)); }

  BCONV_INLINE void advance(Index work) {
    const Index end = min(count_, next_ + 1 + (work * pace_ >> kFractionBits));
    for (Index i = next_; i < end; ++i) prefetch(reinterpret_cast<const void*>(lines_[i]));
    next_ = end;
  }

 private:
  static constexpr Index kCapacity = 8192, kFractionBits = 16;
  Index next_, count_, pace_;
  std::uintptr_t lines_[kCapacity];
};

}  // namespace bconv::BCONV_ISA
