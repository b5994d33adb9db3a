// Lays a kernel's buffers out in the workspace. All of it happens before the threads start, since
// an exception cannot leave a parallel region.
#pragma once

#include "../memory.h"
#include "../threads.h"
#include "simd.h"

// AddressSanitizer sees the workspace as one block, unless it is told of the gaps in it.
#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#define BCONV_GUARD_BYTES 4096
#else
#define BCONV_GUARD_BYTES 0
#define ASAN_POISON_MEMORY_REGION(address, bytes) void()
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) void()
#endif

namespace bconv::BCONV_ISA {

// A bump allocator over the calling thread's workspace.
class Arena {
 public:
  // Runs lay_out(arena) twice: to measure, then on real memory.
  template <class LayOut>
  static void build(LayOut&& lay_out) {
    Arena measured(0);
    lay_out(measured);
    char* const memory = workspace(measured.next_);
    ASAN_POISON_MEMORY_REGION(memory, measured.next_);
    Arena real(reinterpret_cast<std::uintptr_t>(memory));
    lay_out(real);
  }

  template <class T>
  T* take(Index count) {
    const std::uintptr_t address = next_;
    next_ += round_up(count * Index(sizeof(T)), 2 * kCacheLine) + BCONV_GUARD_BYTES;
    if (real_) ASAN_UNPOISON_MEMORY_REGION(reinterpret_cast<T*>(address), count * sizeof(T));
    return reinterpret_cast<T*>(address);
  }

 private:
  explicit Arena(std::uintptr_t start) : next_(start), real_(start != 0) {}
  std::uintptr_t next_;
  bool real_;
};

// One buffer for each thread.
template <class T>
class PerThread {
 public:
  void reserve(Arena& arena, int threads, Index count) {
    stride_ = round_up(count, 2 * kCacheLine);
    data_ = arena.take<T>(threads * stride_);
  }
  T* mine() const { return data_ + thread_number() * stride_; }

 private:
  T* data_ = nullptr;
  Index stride_ = 0;
};

}  // namespace bconv::BCONV_ISA
