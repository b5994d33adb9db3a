// The vector type. Everything in this folder is compiled once per instruction set, inside the
// namespace that BCONV_ISA names, so that the linker cannot mix the sets' code.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include <cstring>
#include <type_traits>
#include <utility>

#include "../api.h"

#define BCONV_INLINE inline __attribute__((always_inline))
#define BCONV_INLINE_LAMBDA __attribute__((always_inline))

namespace bconv::BCONV_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr Index kCacheLine = 64;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = std::int32_t __attribute__((vector_size(4 * kLanes)));

struct Complex {
  Vec re, im;
};

BCONV_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

BCONV_INLINE void prefetch(const void* first, Index bytes) {
  for (Index byte = 0; byte < bytes; byte += kCacheLine) {
    prefetch(static_cast<const char*>(first) + byte);
  }
}

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index vectors_for(Index channels) { return ceil_div(channels, kLanes); }

template <class Body, int... I>
BCONV_INLINE void unroll(Body&& body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}

// Calls body(i) for i < N, with i a compile-time constant.
template <int N, class Body>
BCONV_INLINE void unroll(Body&& body) {
  unroll(body, std::make_integer_sequence<int, N>{});
}

BCONV_INLINE Vec load(const float* from) {
  Vec value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

BCONV_INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

// Only a whole, aligned cache line is worth writing past the caches.
#if defined(__AVX512F__)
constexpr bool kCanStream = true;
BCONV_INLINE void stream(float* to, Vec value) { _mm512_stream_ps(to, value); }
BCONV_INLINE void finish_streams() { _mm_sfence(); }
#else
constexpr bool kCanStream = false;
BCONV_INLINE void stream(float* to, Vec value) { store(to, value); }
BCONV_INLINE void finish_streams() {}
#endif

BCONV_INLINE IntVec lane_numbers() {
  IntVec numbers{};
  unroll<kLanes>([&](int lane) { numbers[lane] = lane; });
  return numbers;
}

// The first `count` lanes only; memory past them is not touched, and loads fill with zeros.
#if defined(__AVX512F__)

BCONV_INLINE __mmask16 first_lanes(int count) { return (1u << count) - 1; }
BCONV_INLINE Vec load(const float* from, int count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
BCONV_INLINE void store(float* to, Vec value, int count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), value);
}
BCONV_INLINE IntVec load_bytes(const std::uint8_t* from, int count) {
  return IntVec(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_maskz_loadu_epi8(first_lanes(count), from)));
}
BCONV_INLINE void store_bytes(std::uint8_t* to, IntVec value, int count) {
  _mm_mask_storeu_epi8(to, first_lanes(count), _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(value)));
}

#else

BCONV_INLINE Vec load(const float* from, int count) {
  if (count == kLanes) return load(from);
#if defined(__AVX2__)
  return _mm256_maskload_ps(from, __m256i(lane_numbers() < count));
#else
  Vec value{};
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
#endif
}
BCONV_INLINE void store(float* to, Vec value, int count) {
  if (count == kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}
BCONV_INLINE IntVec load_bytes(const std::uint8_t* from, int count) {
#if defined(__AVX2__)
  if (count == kLanes) return IntVec(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#endif
  IntVec value{};
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}
BCONV_INLINE void store_bytes(std::uint8_t* to, IntVec value, int count) {
#if defined(__AVX2__)
  if (count == kLanes) {
    const __m256i words = __m256i(value);
    const __m128i halves =
        _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    return _mm_storel_epi64((__m128i*)to, _mm_packus_epi16(halves, halves));
  }
#endif
  for (int lane = 0; lane < count; ++lane) to[lane] = std::uint8_t(value[lane]);
}

#endif

// Swaps the odd blocks of Size lanes in `a` with the even blocks in `b`.
template <int Size, int... Lane>
BCONV_INLINE void swap_blocks(Vec& a, Vec& b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
#define BCONV_SHUFFLE(lanes) __builtin_shufflevector(a, b, lanes...)
#else
#define BCONV_SHUFFLE(lanes) __builtin_shuffle(a, b, IntVec{lanes...})
#endif
  const Vec even = BCONV_SHUFFLE((Lane & Size ? kLanes + Lane - Size : Lane));
  const Vec odd = BCONV_SHUFFLE((Lane & Size ? kLanes + Lane : Lane + Size));
#undef BCONV_SHUFFLE
  a = even;
  b = odd;
}

// The lower halves of both, side by side.
BCONV_INLINE Vec lower_halves(Vec first, Vec second) {
  swap_blocks<kLanes / 2>(first, second, std::make_integer_sequence<int, kLanes>{});
  return first;
}

// The upper half, twice.
BCONV_INLINE Vec upper_half(Vec value) {
  Vec other = value;
  swap_blocks<kLanes / 2>(value, other, std::make_integer_sequence<int, kLanes>{});
  return other;
}

template <int Size = kLanes / 2>
BCONV_INLINE void transpose(Vec (&rows)[kLanes]) {
  unroll<kLanes>([&](auto row) BCONV_INLINE_LAMBDA {
    if constexpr (!(row & Size)) {
      swap_blocks<Size>(rows[row], rows[row + Size], std::make_integer_sequence<int, kLanes>{});
    }
  });
  if constexpr (Size > 1) transpose<Size / 2>(rows);
}

// Lane i < Count is the sum of the lanes of rows[i]. Count is a power of two. Spoils the rows.
template <int Size = 1, int Count>
BCONV_INLINE Vec sum_of_each(Vec (&rows)[Count]) {
  unroll<ceil_div(Count, 2 * Size)>([&](int pair) BCONV_INLINE_LAMBDA {
    Vec &row = rows[2 * Size * pair], other = rows[(2 * Size * pair + Size) % Count];
    swap_blocks<Size>(row, other, std::make_integer_sequence<int, kLanes>{});
    row += other;
  });
  if constexpr (2 * Size < kLanes) return sum_of_each<2 * Size>(rows);
  return rows[0];
}

template <int Size = kLanes / 2>
BCONV_INLINE float largest(Vec value) {
  Vec other = value;
  swap_blocks<Size>(value, other, std::make_integer_sequence<int, kLanes>{});
  value = other > value ? other : value;
  if constexpr (Size > 1) return largest<Size / 2>(value);
  return value[0];
}

// One bit for each lane of a comparison's result.
BCONV_INLINE unsigned lane_bits(IntVec mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

BCONV_INLINE bool any(IntVec mask) { return lane_bits(mask); }

BCONV_INLINE Vec magnitude(Vec value) { return Vec(IntVec(value) & 0x7fffffff); }

BCONV_INLINE Vec square_root(Vec value) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, value);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(value);
#else
  unroll<kLanes>([&](int lane) BCONV_INLINE_LAMBDA { value[lane] = __builtin_sqrtf(value[lane]); });
  return value;
#endif
}

BCONV_INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
BCONV_INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
BCONV_INLINE Complex operator*(float s, Complex a) { return {s * a.re, s * a.im}; }

}  // namespace bconv::BCONV_ISA
