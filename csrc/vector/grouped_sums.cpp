#include "grouped_sums.h"

namespace bconv::BCONV_ISA::grouped {
namespace {

// Each point holds a general register, and x86-64 has no more to spare.
constexpr int kMostPoints = 9;
constexpr Index kTermsBetweenPrefetches = 32;

template <class T>
BCONV_INLINE T* advanced(T* data, Index bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(data) + bytes);
}

template <int Planes, int Points>
void sum_blocks(const Products& job, Lookahead& lookahead, Index plane, const Offset* points,
                Index blocks) {
  const Vec* const factors = job.factors + plane * job.factor_stride;
  const Offset* const last = job.terms.data + job.terms.count;
  for (; blocks > 0; --blocks, points += Points) {
    const Vec* sources[Points];
    Vec sums[Planes][Points];
    unroll<Points>([&](int p) BCONV_INLINE_LAMBDA {
      sources[p] = advanced(job.source, points[p].source);
      // Else the compiler adds the three parts of each address in the loop.
      asm("" : "+r"(sources[p]));
    });
    unroll<Planes>([&](int q) BCONV_INLINE_LAMBDA {
      const Vec start = job.starts ? job.starts[(plane + q) * job.factor_stride] : Vec{};
      unroll<Points>([&](int p) BCONV_INLINE_LAMBDA { sums[q][p] = start; });
    });
    for (const Offset* term = job.terms.data; term != last;) {
      const Offset* const pause = term + min(last - term, kTermsBetweenPrefetches);
      lookahead.advance(Planes * Points * (pause - term));
      for (; term != pause; ++term) {
        Vec factor[Planes];
        unroll<Planes>([&](int q) BCONV_INLINE_LAMBDA {
          factor[q] = *advanced(factors + q * job.factor_stride, term->other);
        });
        unroll<Points>([&](int p) BCONV_INLINE_LAMBDA {
          Vec value = *advanced(sources[p], term->source);
#if defined(__x86_64__)
          // Else it is loaded once for each plane.
          if constexpr (Planes > 1) asm("" : "+v"(value));
#endif
          unroll<Planes>([&](int q) BCONV_INLINE_LAMBDA { sums[q][p] += value * factor[q]; });
        });
      }
    }
    const Index stride = job.result_stride;
    Vec* const results = job.results + plane * stride;
    const auto finish = [&](auto&& put) BCONV_INLINE_LAMBDA {
      unroll<Points>([&](int p) BCONV_INLINE_LAMBDA {
        Vec* const result = advanced(results, points[p].other);
        unroll<Planes>([&](int q) BCONV_INLINE_LAMBDA { put(result[q * stride], sums[q][p]); });
      });
    };
    if (job.accumulates) {
      finish([](Vec& result, Vec sum) BCONV_INLINE_LAMBDA { result += sum; });
    } else {
      finish([](Vec& result, Vec sum) BCONV_INLINE_LAMBDA { result = sum; });
    }
  }
}

// Blocks of two neighbouring sizes cover any number of points, and none is left with too few.
template <int Planes>
void sum_planes(const Products& job, Lookahead& lookahead, Index plane) {
  constexpr int kMost = int(min(kMostPoints, (kRegisters - Planes - 1) / Planes));
  const Index count = job.points.count, blocks = ceil_div(count, kMost);
  const Index size = count / blocks, larger = count % blocks;
  unroll<kMost>([&](auto fewer) BCONV_INLINE_LAMBDA {
    if (fewer == size && larger)
      sum_blocks<Planes, fewer + 1>(job, lookahead, plane, job.points.data, larger);
    if (fewer + 1 == size) {
      const Offset* const rest = job.points.data + larger * (size + 1);
      sum_blocks<Planes, fewer + 1>(job, lookahead, plane, rest, blocks - larger);
    }
  });
}

}  // namespace

void sum_products(const Products& job, Lookahead& lookahead) {
  if (!job.points.count) return;
  Index plane = 0;
  for (; plane + 2 <= job.planes; plane += 2) sum_planes<2>(job, lookahead, plane);
  if (plane < job.planes) sum_planes<1>(job, lookahead, plane);
}

}  // namespace bconv::BCONV_ISA::grouped
