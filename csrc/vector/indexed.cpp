#include "indexed.h"

#include "bfloat16.h"

namespace bconv::BCONV_ISA {
namespace {

template <Factors Kind, int Width>
void sweep(const float* a, const float* b, float* out, Offsets rows, Offsets terms,
           const Index* columns, bool accumulate) {
  // Each addition waits for the one before it, so one column needs more rows.
  constexpr int kRows = Width == 1 ? 8 : 6;
  for (Index first = 0; first < rows.count; first += kRows) {
    // Rows past the last repeat it, and are not stored.
    const float* starts[kRows];
    unroll<kRows>([&](int i) BCONV_INLINE_LAMBDA {
      starts[i] = a + rows.into_a[min(first + i, rows.count - 1)];
    });
    Vec sums[kRows][Width] = {};
    for (Index k = 0; k < terms.count; ++k) {
      const Index offset = terms.into_a[k];
      const float* factors = b + terms.other[k];
      unroll<kRows * Width>([&](int n) BCONV_INLINE_LAMBDA {
        const float* scalar = starts[n / Width] + offset;
        const Vec vector = load(factors + n % Width * kLanes);
        if constexpr (Kind == Factors::kFloats) {
          sums[n / Width][n % Width] += *scalar * vector;
        } else {
          const BitsVec pair = BitsVec{} + *reinterpret_cast<const std::uint32_t*>(scalar);
          add_dot<Kind>(sums[n / Width][n % Width], Vec(pair), vector);
        }
      });
    }
    unroll<kRows>([&](int i) BCONV_INLINE_LAMBDA {
      if (first + i >= rows.count) return;
      float* row = out + rows.other[first + i];
      unroll<Width>([&](int j) BCONV_INLINE_LAMBDA {
        store(row + columns[j], accumulate ? load(row + columns[j]) + sums[i][j] : sums[i][j]);
      });
    });
  }
}

}  // namespace

void add_products(Factors factors, const float* a, const float* b, float* out, Offsets rows,
                  Offsets terms, Columns columns, bool accumulate) {
  for (Index k = 0; k < terms.count; k += kTermsAtOnce) {
    const Offsets part{terms.into_a + k, terms.other + k, min(kTermsAtOnce, terms.count - k)};
    unroll<kStripVectors>([&](auto narrower) {
      if (columns.count != narrower + 1) return;
      const auto chosen = factors == Factors::kFloats ? sweep<Factors::kFloats, narrower + 1>
                          : factors == Factors::kPairs
                              ? sweep<Factors::kPairs, narrower + 1>
                              : sweep<Factors::kEmulatedPairs, narrower + 1>;
      chosen(a, b, out, rows, part, columns.offsets, accumulate || k > 0);
    });
  }
}

}  // namespace bconv::BCONV_ISA
