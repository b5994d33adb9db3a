// Every size comes from one recursive template that unrolls to straight-line code.
#include "fft.h"

namespace bconv::BCONV_ISA {
namespace {

// std::cos is not constexpr.
constexpr double cos_of_turn(int numerator, int denominator) {
  const double angle = 6.283185307179586476925 * (numerator % denominator) / denominator;
  double sum = 1, term = 1;
  for (int n = 2; n < 60; n += 2) sum += term *= -angle * angle / (n * (n - 1));
  return sum;
}

template <int K, int N>
constexpr float kCos = float(cos_of_turn(K, N));
template <int K, int N>
constexpr float kSin = float(cos_of_turn(4 * K + 3 * N, 4 * N));

BCONV_INLINE Complex plus_i(Complex a, Complex b) { return {a.re - b.im, a.im + b.re}; }
BCONV_INLINE Complex minus_i(Complex a, Complex b) { return {a.re + b.im, a.im - b.re}; }

// z·exp(−2πi·K/N)
template <int K, int N>
BCONV_INLINE Complex rotate(Complex z) {
  if constexpr (K == 0) return z;
  if constexpr (4 * K == N) return {z.im, -z.re};
  return minus_i(kCos<K, N> * z, kSin<K, N> * z);
}

constexpr int smallest_prime_factor(int n) {
  int p = 2;
  while (n % p) ++p;
  return p;
}

// A factor that is coprime to the rest where there is one, since that split needs no twiddles.
constexpr int first_factor(int n) {
  const int prime = smallest_prime_factor(n);
  int power = prime;
  while (n / power % prime == 0) power *= prime;
  if (power < n) return power;
  return prime == 2 ? 4 : prime;
}

constexpr int with_remainders(int a, int modulus_a, int b, int modulus_b) {
  while (a % modulus_b != b) a += modulus_a;
  return a;
}

template <int N, class Load, class Store>
BCONV_INLINE void dft(Load&& in, Store&& out);

// Bins k and N − k share their sums over z[n] + z[N − n] and over z[n] − z[N − n].
template <int N, class Load, class Store>
BCONV_INLINE void odd_prime_dft(Load&& in, Store&& out) {
  constexpr int kHalf = N / 2;
  const Complex first = in(0);
  Complex sums[kHalf], differences[kHalf], total = first;
  unroll<kHalf>([&](auto n) BCONV_INLINE_LAMBDA {
    const Complex low = in(n + 1), high = in(N - 1 - n);
    sums[n] = low + high;
    differences[n] = low - high;
    total = total + sums[n];
  });
  out(0, total);
  unroll<kHalf>([&](auto bin) BCONV_INLINE_LAMBDA {
    constexpr int k = bin + 1;
    // The first sine is factored out, so that it fuses with the last addition.
    Complex even = first, odd = differences[0];
    unroll<kHalf>([&](auto n) BCONV_INLINE_LAMBDA {
      even = even + kCos<k*(n + 1), N> * sums[n];
      if constexpr (n > 0) odd = odd + (kSin<k*(n + 1), N> / kSin<k, N>)*differences[n];
    });
    out(k, minus_i(even, kSin<k, N> * odd));
    out(N - k, plus_i(even, kSin<k, N> * odd));
  });
}

// N = A·B: B transforms of size A, then A of size B. Good–Thomas indexing where A and B are
// coprime, Cooley–Tukey where they are not.
template <int A, int B, class Load, class Store>
BCONV_INLINE void composite_dft(Load&& in, Store&& out) {
  constexpr int N = A * B;
  constexpr bool kCoprime = B % smallest_prime_factor(A) != 0;
  Complex middle[A][B];
  unroll<B>([&](auto b) BCONV_INLINE_LAMBDA {
    dft<A>([&](int a) BCONV_INLINE_LAMBDA { return in((B * a + (kCoprime ? A : 1) * b) % N); },
           [&](int a, Complex z) BCONV_INLINE_LAMBDA { middle[a][b] = z; });
  });
  unroll<A>([&](auto outer) BCONV_INLINE_LAMBDA {
    constexpr int a = outer;
    if constexpr (!kCoprime) {
      unroll<B>([&](auto b) BCONV_INLINE_LAMBDA { middle[a][b] = rotate<a * b, N>(middle[a][b]); });
    }
    constexpr int kFirst = kCoprime ? with_remainders(a, A, 0, B) : a;
    constexpr int kStep = kCoprime ? with_remainders(0, A, 1, B) : A;
    dft<B>([&](int b) BCONV_INLINE_LAMBDA { return middle[a][b]; },
           [&](int b, Complex z) BCONV_INLINE_LAMBDA { out((kFirst + kStep * b) % N, z); });
  });
}

template <int N, class Load, class Store>
BCONV_INLINE void dft(Load&& in, Store&& out) {
  if constexpr (N == 2) {
    const Complex a = in(0), b = in(1);
    out(0, a + b);
    out(1, a - b);
  } else if constexpr (N == 4) {
    const Complex a = in(0), b = in(1), c = in(2), d = in(3);
    out(0, (a + c) + (b + d));
    out(2, (a + c) - (b + d));
    out(1, minus_i(a - c, b - d));
    out(3, plus_i(a - c, b - d));
  } else if constexpr (smallest_prime_factor(N) == N) {
    odd_prime_dft<N>(in, out);
  } else {
    composite_dft<first_factor(N), N / first_factor(N)>(in, out);
  }
}

template <int N, class Load>
BCONV_INLINE void inverse_dft(Load&& in, Complex* signal) {
  dft<N>(in, [&](int n, Complex z) BCONV_INLINE_LAMBDA { signal[(N - n) % N] = z; });
}

template <int N>
void forward(const Complex* signal, Complex* bins, Index stride) {
  dft<N>([&](int n) BCONV_INLINE_LAMBDA { return signal[n]; },
         [&](int k, Complex z) BCONV_INLINE_LAMBDA { bins[k * stride] = z; });
}

template <int N>
void inverse(const Complex* bins, Index stride, Complex* signal) {
  inverse_dft<N>([&](int k) BCONV_INLINE_LAMBDA { return bins[k * stride]; }, signal);
}

template <int N>
void forward_real(const Complex* pair, Complex* first, Complex* second, Index stride) {
  // Bins k and N − k are stored as soon as both are known, so that neither is spilled meanwhile.
  Complex bins[N];
  std::uint64_t known = 0;
  const auto separate = [&](int bin, Complex z) BCONV_INLINE_LAMBDA {
    bins[bin] = z;
    known |= std::uint64_t{1} << bin;
    const int k = min(bin, N - bin) % ceil_div(N, 2), partner = k ? N - k : N % 2 ? 0 : N / 2;
    if (!(known >> k & known >> partner & 1)) return;
    if (k == 0) {
      first[0] = {bins[0].re, bins[partner].re};
      second[0] = {bins[0].im, bins[partner].im};
      return;
    }
    const Complex low = 0.5f * bins[k], high = 0.5f * bins[partner];
    first[k * stride] = {low.re + high.re, low.im - high.im};
    second[k * stride] = {low.im + high.im, high.re - low.re};
  };
  dft<N>([&](int n) BCONV_INLINE_LAMBDA { return pair[n]; }, separate);
}

template <int N>
void inverse_real(const Complex* first, const Complex* second, Index stride, Complex* pair) {
  // Each value is needed twice. Unless it is loaded twice, it is spilled in between.
  const Complex *first_again = first, *second_again = second;
  asm("" : "+r"(first_again), "+r"(second_again));
  const auto bin = [&](int k) BCONV_INLINE_LAMBDA -> Complex {
    if (k == 0) return {first->re, second->re};
    if (2 * k == N) return {first->im, second->im};
    if (2 * k < N) return plus_i(first[k * stride], second[k * stride]);
    const Complex a = first_again[(N - k) * stride], b = second_again[(N - k) * stride];
    return {a.re + b.im, b.re - a.im};
  };
  inverse_dft<N>(bin, pair);
}

template <int N>
constexpr Codelets kCodelets{forward<N>, inverse<N>, forward_real<N>, inverse_real<N>};

}  // namespace

const Codelets& codelets(Index size) {
  const Codelets* found = nullptr;
  unroll<std::extent_v<decltype(kTransformSizes)>>([&](auto i) {
    if (kTransformSizes[i] == size) found = &kCodelets<kTransformSizes[i]>;
  });
  return *found;
}

}  // namespace bconv::BCONV_ISA
