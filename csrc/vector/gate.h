// What a convolution does to each run of pixels after its products, or before those of its
// backward pass. With one branch, the line for v is not used.
#pragma once

#include "activations.h"
#include "arena.h"
#include "pixels.h"

namespace bconv::BCONV_ISA {

inline Vec bias_of(const ConvForward& args, Index branch, Index vector) {
  const float* biases = args.bias[branch];
  return biases ? load(biases + vector * kLanes, lanes_in_use(args.y.channels, vector)) : Vec{};
}

// Adds the biases, saves the branches if asked to, and writes gate(u)·v, plus the addend.
inline void write_gated(const ConvForward& args, const Run& run, const Line u, const Line v) {
  for (Index branch = 0; branch < args.branches; ++branch) {
    const Line line = branch ? v : u;
    if (args.bias[branch]) {
      const Vec bias = bias_of(args, branch, run.vector);
      for (Index j = 0; j < run.length; ++j) line[j] += bias;
    }
    if (args.saved[branch].data)
      write_pixels(args.saved[branch], run, [=](Index j) { return line[j]; });
  }
  with_gate(args.gate, args.branches, [&]<class G, int Branches>() BCONV_INLINE_LAMBDA {
    write_sum(args.y, args.addend, run, [=](Index j) BCONV_INLINE_LAMBDA {
      return Branches == 2 ? G(u[j]).value * v[j] : G(u[j]).value;
    });
  });
}

// The branches' gradients. visit(branch, value) is called on each.
template <class Visit>
BCONV_INLINE void read_gated(const ConvBackward& args, const Run run, const Line for_u,
                             const Line for_v, Visit&& visit) {
  Staging staging[3];
  const PixelReader grad(args.grad, run, staging[0]);
  const PixelReader u = args.saved[0].data ? PixelReader(args.saved[0], run, staging[1]) : grad;
  const PixelReader v = args.saved[1].data ? PixelReader(args.saved[1], run, staging[2]) : grad;
  with_gate(args.gate, args.branches, [&]<class G, int Branches>() BCONV_INLINE_LAMBDA {
    for (Index j = 0; j < run.length; ++j) {
      const Vec g = grad[j];
      const G gate(u[j]);
      const Vec of_u = gate.chain(Branches == 2 ? g * v[j] : g);
      visit(0, for_u[j] = of_u);
      if constexpr (Branches == 2) visit(1, for_v[j] = g * gate.value);
    }
  });
}

// Each team's share of the biases' gradients, for each lane of each output plane.
class BiasSums {
 public:
  void reserve(Arena& arena, Index teams, Index planes) {
    lanes_ = planes * kLanes;
    sums_ = arena.take<double>(teams * lanes_);
  }

  void clear(Index teams) const { std::memset(sums_, 0, teams * lanes_ * sizeof(double)); }

  void add(Index team, Index plane, Vec value) const {
    double* sums = sums_ + team * lanes_ + plane * kLanes;
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += value[lane];
  }

  void write(const ConvBackward& args) const {
    for (Index branch = 0; branch < args.branches && args.grad_bias[branch]; ++branch) {
      for (Index output = 0; output < args.grad.channels; ++output) {
        const Index lane = (output / kLanes * args.branches + branch) * kLanes + output % kLanes;
        double sum = 0;
        for (Index team = 0; team < args.teams; ++team) sum += sums_[team * lanes_ + lane];
        args.grad_bias[branch][output] = float(sum);
      }
    }
  }

 private:
  double* sums_ = nullptr;
  Index lanes_ = 0;
};

}  // namespace bconv::BCONV_ISA
