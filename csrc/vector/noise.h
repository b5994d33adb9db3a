// How much rounding noise a transform leaves in a tile's result.
//
// A direct convolution's error follows one window. A transform's is spread over the whole tile: in
// output channel o its root mean square is about
//   kRounding · sqrt(Σ_i ‖W_oi‖²·mean(x_i²) + mean(result_o²)).
// The first sum has the form of a frequency's product. So every transform carries its channels'
// energies in one more bin, and the products add them up at little cost, under any schedule.
#pragma once

#include "simd.h"

namespace bconv::BCONV_ISA {

constexpr float kRounding = 2e-7f;
constexpr float kInfinity = __builtin_inff();

// The Euclidean norm of the values in each lane. Where the squares leave float's range it is an
// upper bound.
class Norm {
 public:
  BCONV_INLINE void add(Vec value) {
    const IntVec size = IntVec(magnitude(value));  // as an integer, a NaN is the largest
    squares_ += value * value;
    peak_ = size > peak_ ? size : peak_;
  }

  Vec value() const {
    const IntVec in_range = (squares_ > 0x1p-100f) & (squares_ < kInfinity);
    return in_range ? square_root(squares_) : float(kLargestTransform) * Vec(peak_);
  }

 private:
  Vec squares_{};
  IntVec peak_{};
};

// The square of norm·scale. A product of two never underflows, so only zeros are taken to have no
// noise. Norms outside about 1e±12 make the noise seem larger, which costs time and no accuracy.
constexpr float kEnergyGain = 0x1p8f;

inline Vec energy(Vec norm, float scale = 1) {
  constexpr float kLeast = 0x1p-63f;
  const Vec scaled = norm * scale * kEnergyGain, square = scaled * scaled;
  return ((norm != 0) & (square < kLeast)) ? Vec{} + kLeast : square;
}

// The root of a sum of products of two energies, in the norms' own units.
inline Vec root_of(Vec energies) {
  return square_root(energies) * (1 / (kEnergyGain * kEnergyGain));
}

// The value of larger magnitude. A NaN counts as the largest.
inline Vec max_magnitude(Vec a, Vec b) {
  return IntVec(magnitude(a)) > IntVec(magnitude(b)) ? a : b;
}

// An estimate of the rounding error in one plane of a result.
class Noise {
 public:
  Noise() = default;

  // The tile's norms were divided by `unit`.
  Noise(Vec energies, float unit, Index area) {
    constexpr float kUnderflow = 1e-31f;
    terms_ = root_of(energies) * (unit / __builtin_sqrtf(float(area)));
    terms_ = ((energies != 0) & (terms_ < kUnderflow)) ? Vec{} + kUnderflow : terms_;
    scale_ = terms_ > 0 ? 1 / terms_ : Vec{};
    extreme_ = any((scale_ > 1e12f) | (terms_ > 1e12f));
  }

  // Every bin of the result must be added.
  BCONV_INLINE void add(const Complex* bins, Index count) {
    if (extreme_) {
      power_ +=
          power(count, [&](Index i) { return Complex{scale_ * bins[i].re, scale_ * bins[i].im}; });
    } else {
      power_ += scale_ * scale_ * power(count, [&](Index i) { return bins[i]; });
    }
  }

  // By Parseval's theorem, from half of the bins.
  Vec value() const { return kRounding * terms_ * square_root(1 + 2 * power_); }

 private:
  template <class Bin>
  static BCONV_INLINE Vec power(Index count, Bin&& bin) {
    Complex sums[4] = {};
    const auto add = [&](Complex& sum, Complex z)
                         BCONV_INLINE_LAMBDA { sum = sum + Complex{z.re * z.re, z.im * z.im}; };
    Index i = 0;
    for (; i + 4 <= count; i += 4)
      unroll<4>([&](int k) BCONV_INLINE_LAMBDA { add(sums[k], bin(i + k)); });
    for (; i < count; ++i) add(sums[0], bin(i));
    const Complex total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return total.re + total.im;
  }

  Vec terms_, scale_, power_{};
  bool extreme_;  // so that the bins' squares could leave float's range
};

}  // namespace bconv::BCONV_ISA
