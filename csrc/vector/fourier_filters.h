#pragma once

#include "arena.h"
#include "product.h"

namespace bconv::BCONV_ISA {

// Transformed filters: a matrix of vectors at each frequency, stored frequency by frequency.
class FourierFilters {
 public:
  FourierFilters(Index bins, Index rows, Index columns)
      : bins_(bins), size_(rows * columns), columns_(columns) {}

  std::size_t bytes() const { return bins_ * bin_stride() * sizeof(Complex); }
  void place(char* memory) { data_ = reinterpret_cast<Complex*>(memory); }
  void reserve(Arena& arena, Index copies = 1) { place(arena.take<char>(copies * bytes())); }

  FourierFilters copy(Index number) const {
    FourierFilters other = *this;
    other.data_ += number * bins_ * bin_stride();
    return other;
  }

  FourierPlanes row(Index row) const { return {data_ + row * columns_, 1, bin_stride()}; }
  Matrix at(Index bin) const { return {data_ + bin * bin_stride(), columns_, 1}; }
  Index size() const { return size_; }
  void prefetch(Index bin, Prefetcher& prefetcher) const { prefetcher.add(at(bin).data, 1, size_); }

 private:
  // Odd, so that a column's bins fall into different cache sets.
  Index bin_stride() const { return size_ | 1; }

  Complex* data_ = nullptr;
  Index bins_, size_, columns_;
};

}  // namespace bconv::BCONV_ISA
