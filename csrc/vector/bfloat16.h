// bfloat16 is the upper half of a float. A pair is two of them in one lane, and one dot-product
// instruction multiplies two pairs and adds both products to a float.
#pragma once

#include "simd.h"

namespace bconv::BCONV_ISA {

using Bfloat16 = std::uint16_t;
using HalfVec = Bfloat16 __attribute__((vector_size(2 * kLanes)));
using BitsVec = std::uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr std::uint32_t kUpperHalf = 0xffff0000;

// To the nearest, ties to even.
BCONV_INLINE Vec round_to_bfloat16(Vec value) {
  const BitsVec bits = BitsVec(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) & kUpperHalf;
  return Vec(value == value ? rounded : BitsVec{} + 0x7fc00000);
}

BCONV_INLINE float widen(float value) { return value; }
BCONV_INLINE float widen(Bfloat16 value) {
  const std::uint32_t bits = std::uint32_t{value} << 16;
  float result;
  std::memcpy(&result, &bits, sizeof result);
  return result;
}

BCONV_INLINE Vec load(const Bfloat16* from, int count) {
#if defined(__AVX512F__)
  const __m256i halves = _mm256_maskz_loadu_epi16(first_lanes(count), from);
  return Vec(BitsVec(_mm512_maskz_cvtepu16_epi32(0xffff, halves)) << 16);
#else
  HalfVec halves{};
  std::memcpy(&halves, from, count == kLanes ? sizeof halves : count * sizeof(Bfloat16));
  return Vec(__builtin_convertvector(halves, BitsVec) << 16);
#endif
}

BCONV_INLINE void store(Bfloat16* to, Vec value, int count) {
  const BitsVec result = BitsVec(round_to_bfloat16(value)) >> 16;
#if defined(__AVX512F__)
  _mm256_mask_storeu_epi16(to, first_lanes(count),
                           _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(result)));
#else
  const HalfVec halves = __builtin_convertvector(result, HalfVec);
  std::memcpy(to, &halves, count == kLanes ? sizeof halves : count * sizeof(Bfloat16));
#endif
}

// Of values that are rounded already.
BCONV_INLINE Vec pair_of(Vec first, Vec second) {
  return Vec(BitsVec(first) >> 16 | BitsVec(second));
}
BCONV_INLINE Vec first_of(Vec pair) { return Vec(BitsVec(pair) << 16); }
BCONV_INLINE Vec second_of(Vec pair) { return Vec(BitsVec(pair) & kUpperHalf); }

// Calls run<Element, Paired>() for an array of this type. Only bfloat16 is ever paired.
template <class Run>
BCONV_INLINE void with_factors(bool bfloat16, bool paired, Run&& run) {
  if (!bfloat16) return run.template operator()<float, false>();
  if (!paired) return run.template operator()<Bfloat16, false>();
  run.template operator()<Bfloat16, true>();
}

// `count` values. If Paired, the first `partners` of them take in those `distance` further on.
template <bool Paired, class Element>
BCONV_INLINE Vec load_factors(const Element* from, int count, Index distance, int partners) {
  const Vec first = load(from, count);
  if constexpr (!Paired) return first;
  return pair_of(first, partners ? load(from + distance, partners) : Vec{});
}

// The instruction is written out, so that one build serves AVX-512 with and without it.
template <Factors Kind>
BCONV_INLINE void add_dot(Vec& sum, Vec a, Vec b) {
#if defined(__AVX512F__)
  if constexpr (Kind == Factors::kPairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return;
  }
#endif
  sum += second_of(a) * second_of(b);
  sum += first_of(a) * first_of(b);
}

}  // namespace bconv::BCONV_ISA
