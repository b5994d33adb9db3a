// Finds the results of a transform that its noise could spoil, a row at a time.
//
// A pixel is inexact if, summed over its channels, the squared error that the noise causes exceeds
// tolerance² times the squared result. For gate(u)·v that error is gate(u)·noise(v) and
// gate′(u)·v·noise(u). A NaN or an infinity, in the values or in their noise, fails that test.
//
// A single value is faint if the noise alone could have made it. The backward pass multiplies by
// each branch's values, and may weigh one channel alone. So where two neighbours in a branch are
// both dim, as seldom happens by chance, all of the row's dim values count as faint.
#pragma once

#include "activations.h"
#include "noise.h"
#include "transform.h"

namespace bconv::BCONV_ISA {

// A spike's noise is not spread evenly, and one 4×4 region can get ten times its share. These keep
// even that one within the promised 1e-4 and 1e-3.
constexpr float kOutputTolerance = 5e-6f, kGradientTolerance = 1e-4f;

// One bit for each pixel of a tile's row.
using Pixels = std::uint64_t;

// Compares the rows of one tile's result with that tile's noise.
class RowCheck {
 public:
  // Of planes v·branches + b, for up to a group's vectors.
  RowCheck(Gate gate, int branches, Index vectors, const Vec* noises, const Vec* biases,
           float tolerance)
      : gated(gate != Gate::kNone),
        vectors(vectors),
        near_zero_(kPeak * tolerance * kPeak * tolerance),
        dim_(kDim * tolerance * kDim * tolerance) {
    for (Index v = 0; v < vectors; ++v) weights_[v] = Vec{} + 1;
    for (Index branch = 0; branch < branches; ++branch) {
      Vec levels[kGroupVectors];
      for (Index v = 0; v < vectors; ++v) {
        const Index plane = v * branches + branch;
        // A sigmoid is ½ + u/4 near zero, so there it is u + 2 that must stand out from the noise.
        const Vec bias = biases[plane] + (branch == 0 && gate == Gate::kSigmoid ? 2.0f : 0.0f);
        const Vec noise = noises[plane], least = 0x1p-24f * magnitude(bias);
        levels[v] = noise < least ? least : noise;
        scales_[plane] = levels[v] == 0 ? Vec{} : tolerance / levels[v];
        offsets_[plane] = levels[v] == 0 ? Vec{} + kExact : bias * scales_[plane];
        if (branch == 0) u_biases_[v] = biases[plane];
        finite &= !any(!(noise < kInfinity));
      }
      normalise(levels);
      for (Index v = 0; v < vectors; ++v) weights_[v] *= levels[v];
    }
    normalise(weights_);
    Vec total[1] = {};
    for (Index v = 0; v < vectors; ++v) total[0] += weights_[v] *= weights_[v];
    // Where both branches read zero, the error is the product of their noises.
    needed_ = branches == 2 ? near_zero_ : sum_of_each(total)[0];
    // In a smooth gate's tail, the squares of both signal and error can underflow.
    if (gated) needed_ = gate == Gate::kRelu ? 0 : 1e-30f;
    // A saturated sigmoid's slope is off by as much as u is, however large u may be.
    for (Index v = 0; v < vectors && gate == Gate::kSigmoid; ++v) {
      if (any(noises[v * branches] > kSigmoidNoise)) needed_ = kInfinity;
    }
  }

  const bool gated;
  const Index vectors;
  bool finite = true;

  struct Findings {
    Pixels inexact;
    float faint;  // the squared ratio below which a value is faint; zero if none is
  };

  template <class G, int Branches>
  BCONV_INLINE Findings find(const Lines& lines, Index length) const {
    Vec least[2] = {Vec{} + kInfinity, Vec{} + kInfinity};
    Pixels inexact = 0;
    if (length < kAtOnce) {
      for (Index j = 0; j < length; ++j)
        inexact |= check<G, Branches, 1>(lines.from(j), least) << j;
    } else {
      for (Index j = 0; j < length; j += kAtOnce) {
        const Index first = min(j, length - kAtOnce);
        inexact |= check<G, Branches, kAtOnce>(lines.from(first), least) << first;
      }
    }
    return {inexact, any(least[1] < dim_) ? dim_ : any(least[0] < near_zero_) ? near_zero_ : 0};
  }

  // Before its bias.
  IntVec is_faint(Index plane, Vec value, float limit) const {
    const Vec ratio = value * scales_[plane] + offsets_[plane];
    return ratio * ratio < limit;
  }
  IntVec is_near_zero(Index plane, Vec value) const { return is_faint(plane, value, near_zero_); }

  // Whether a part of a value's sum is too large to be faint, so that any sum would round as much.
  IntVec stands_out(Index plane, Vec part, float limit) const {
    const Vec ratio = part * scales_[plane];
    return ratio * ratio >= limit;
  }

 private:
  // The largest noise in a tile, over its root mean square.
  static constexpr float kPeak = 64;
  // Above this many times its noise, a value is accurate enough for the gradients.
  static constexpr float kDim = 4096;
  // That of a tile whose u is about 100 throughout.
  static constexpr float kSigmoidNoise = 3e-5f;
  static constexpr int kAtOnce = min(8, kLanes);
  // The ratio of a lane without noise.
  static constexpr float kExact = 1e3f;

  // The largest becomes 1. None becomes 0, so a branch is still judged where the other is all zero.
  void normalise(Vec* values) const {
    Vec most{};
    for (Index v = 0; v < vectors; ++v) most = values[v] > most ? values[v] : most;
    const float top = largest(most);
    for (Index v = 0; v < vectors; ++v) {
      const Vec share = top == 0 ? Vec{} + 1 : values[v] / top;
      values[v] = share < 0x1p-100f ? Vec{} + 0x1p-100f : share;
    }
  }

  // In ratios a and b of a value to noise / tolerance, which keeps all squares within range.
  // `least` gets the smallest square of a value, and of two neighbours.
  template <class G, int Branches, int Count>
  BCONV_INLINE Pixels check(Lines lines, Vec (&least)[2]) const {
    Vec margins[Count] = {};
    for (Index v = 0; v < vectors; ++v) {
      const Index first = v * Branches, last = first + Branches - 1;
      const Line us = lines(first), vs = lines(last);
      Vec before{};
      unroll<Count>([&](int j) BCONV_INLINE_LAMBDA {
        const Vec a = us[j] * scales_[first] + offsets_[first], aa = a * a;
        Vec margin = aa, smaller = aa;
        Vec bb{};
        if constexpr (Branches == 2) {
          const Vec b = vs[j] * scales_[last] + offsets_[last];
          bb = b * b;
          margin = aa * bb - (aa + bb);
          smaller = aa < bb ? aa : bb;
        }
        if constexpr (!std::is_same_v<G, NoGate>) {
          const G gate(us[j] + u_biases_[v]);
          const Vec signal = scales_[first] == 0 ? a : gate.value * scales_[first];
          const Vec slope = gate.chain(Vec{} + 1), net = signal * signal - slope * slope;
          // A closed gate must not hide an overflow.
          margin = (Branches == 2 ? net * bb - signal * signal : net) + 0 * a;
        }
        least[0] = least[0] < smaller ? least[0] : smaller;
        if constexpr (Branches == 2 || !std::is_same_v<G, NoGate>) {
          if (j % 2 || Count == 1)
            least[1] = least[1] < before + smaller ? least[1] : before + smaller;
          before = smaller;
        }
        margins[j] += weights_[v] * margin;
      });
    }
    const Vec sums = sum_of_each(margins);
    return lane_bits(!((sums >= needed_) & (sums < kInfinity))) & ((1 << Count) - 1);
  }

  const float near_zero_, dim_;
  float needed_;
  Vec scales_[kGroupPlanes], offsets_[kGroupPlanes], weights_[kGroupVectors],
      u_biases_[kGroupVectors];
};

}  // namespace bconv::BCONV_ISA
