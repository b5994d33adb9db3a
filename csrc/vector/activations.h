// The gates. Each is made from u, and gives gate(u) and, by the chain rule, grad·gate′(u).
// Both are accurate to a few roundings in either tail.
#pragma once

#include "simd.h"

namespace bconv::BCONV_ISA {

template <std::size_t N>
BCONV_INLINE Vec polynomial(Vec x, const float (&coefficients)[N]) {
  Vec sum = Vec{} + coefficients[N - 1];
  unroll<N - 1>([&](int i) BCONV_INLINE_LAMBDA { sum = sum * x + coefficients[N - 2 - i]; });
  return sum;
}

// Of x ≤ 0, as 2ⁿ·exp(r) with |r| ≤ ln 2 / 2.
BCONV_INLINE Vec exponential(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // leaves n in a sum's low bits
  constexpr float kFit[] = {1, 0.99999971f, 0.49999151f, 0.16667637f, 0.04189773f, 0.00829015f};
  const Vec shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  // 2ⁿ⁺⁶⁴ is a normal number even where the result is not.
  const Vec power = Vec((IntVec(shifted) << 23) + ((127 + 64) << 23));
  return x < -104 ? Vec{} : polynomial(r, kFit) * power * 0x1p-64f;
}

struct NoGate {
  const Vec value;
  BCONV_INLINE explicit NoGate(Vec u) : value(u) {}
  BCONV_INLINE Vec chain(Vec grad) const { return grad; }
};

struct Relu {
  const Vec value;
  BCONV_INLINE explicit Relu(Vec u) : value(u < 0 ? Vec{} : u) {}
  BCONV_INLINE Vec chain(Vec grad) const { return value <= 0 ? Vec{} : grad; }
};

struct Sigmoid {
  Vec value, complement;
  BCONV_INLINE explicit Sigmoid(Vec u) {
    const Vec ratio = exponential(-magnitude(u)), larger = 1 / (1 + ratio),
              smaller = ratio * larger;
    value = u < 0 ? smaller : larger;
    complement = u < 0 ? larger : smaller;
  }
  BCONV_INLINE Vec chain(Vec grad) const { return grad * (value * complement); }
};

struct Silu {
  const Sigmoid sigmoid;
  const Vec value;
  BCONV_INLINE explicit Silu(Vec u) : sigmoid(u), value(u * sigmoid.value) {}
  BCONV_INLINE Vec chain(Vec grad) const {
    return grad * (sigmoid.value + value * sigmoid.complement);
  }
};

// u·Φ(u), with Φ(−|u|) = exp(−u²/2)·t·P(t) for t = 1 / (1 + 0.3·|u|). P is fitted to within 1.3e-7.
struct Gelu {
  Vec value, slope;
  BCONV_INLINE explicit Gelu(Vec u) {
    constexpr float kFit[] = {0.11962632f,  0.12079946f, 0.09963081f,  0.12949055f,
                              -0.05543280f, 0.20824737f, -0.15829872f, 0.03593696f};
    const Vec bell = exponential(-0.5f * u * u), t = 1 / (1 + 0.3f * magnitude(u));
    const Vec tail = bell * t * polynomial(t, kFit), below = u < 0 ? tail : 1 - tail;
    value = u * below;
    slope = below + 0.39894228f * u * bell;
  }
  BCONV_INLINE Vec chain(Vec grad) const { return grad * slope; }
};

// Calls body.template operator()<G, branches>(), with G the gate's class.
template <class Body>
BCONV_INLINE auto with_gate(Gate gate, int branches, Body&& body) {
  const auto run = [&]<class G>() BCONV_INLINE_LAMBDA {
    return branches == 2 ? body.template operator()<G, 2>() : body.template operator()<G, 1>();
  };
  switch (gate) {
    case Gate::kRelu:
      return run.template operator()<Relu>();
    case Gate::kSigmoid:
      return run.template operator()<Sigmoid>();
    case Gate::kSilu:
      return run.template operator()<Silu>();
    case Gate::kGelu:
      return run.template operator()<Gelu>();
    default:
      return run.template operator()<NoGate>();
  }
}

}  // namespace bconv::BCONV_ISA
