// What the kernels take, in types that are the same for every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bconv {

using Index = std::ptrdiff_t;

// The sides of a transform that have a codelet. At 35, or with a prime factor over 13, a transform
// costs more than its fewer bins save.
constexpr int kTransformSizes[] = {4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15, 16, 18,
                                   20, 21, 24, 25, 27, 28, 30, 32, 33, 36, 40, 42, 45, 48};
constexpr int kLargestTransform = 48;
constexpr int kLargestSpectralStride = kLargestTransform / kTransformSizes[0];
// An argmax holds four bits of the row and four of the column.
constexpr int kLargestPoolWindow = 16;
constexpr int kFrameChannels = 3;

// A four-dimensional array with strides in elements. Null data stands for an absent argument.
template <class T>
struct Images {
  T* data = nullptr;
  Index count = 0, channels = 0, height = 0, width = 0;
  Index image_stride = 0, channel_stride = 0, row_stride = 0, column_stride = 0;
  bool bfloat16 = false;  // stored so, though read and written as floats
  bool streamed = false;  // written past the caches, which spares reading the old contents
};

template <class T>
constexpr Index element_bytes(const Images<T>& images) {
  return images.bfloat16 ? 2 : sizeof(T);
}

// How one axis of a convolution is cut into tiles.
struct Axis {
  Index transform;  // the side of a tile; a spectral one's is the stride times a codelet's
  Index step;       // outputs that one tile yields
  Index padding;
  Index dilation;
  Index stride;
};

// The part of the filters' matrices that a thread transforms at a time, in planes.
struct Chunk {
  Index rows, columns;
};

// In the order of GATES in bconv/ops/reference/gate.py.
enum class Gate { kNone, kRelu, kSigmoid, kSilu, kGelu, kCount };

// What the direct kernels multiply: floats, or pairs of bfloat16 with or without an instruction.
enum class Factors { kFloats, kPairs, kEmulatedPairs };

// The arguments that both passes of a dense convolution take, and its schedule.
struct Convolution {
  Images<const float> x;
  int branches;  // 2: y = gate(u)·v.  1: y = gate(u).
  Gate gate;
  Images<const float> weight[2];
  Axis rows, columns;
  Index block;  // tiles that are multiplied together at each frequency
  Index teams;  // groups of threads, each with its own images
  bool banded;  // or with its own bands of images
  Chunk chunk;  // no rows: the transformed filters are held whole
  Factors factors;
  int threads;
};

struct ConvForward : Convolution {
  bool reuse_filters;  // cache the transformed filters for the next call
  const float* bias[2];
  Images<const float> addend;  // added to y
  Images<float> y;
  Images<float> saved[2];  // u and v, for the backward pass
};

struct ConvBackward : Convolution {
  Images<const float> grad;
  Images<const float> saved[2];  // absent for one branch without a gate
  Images<const float> addend;    // added to grad_x; must be grad_x itself where tiles overlap
  Images<float> grad_x;
  Images<float> grad_weight[2];
  float* grad_bias[2];
};

// A convolution with few channels in each group. Biases are [channels, 1, 1, 1].
struct Grouped {
  Images<const float> x, weight[2], bias[2];
  Images<const float> addend;  // added to y, or to grad_x
  int branches;
  Gate gate;
  Index groups;
  Axis rows, columns;  // their `transform` is not used
  Index span;          // groups in a vector, a power of two; if 1, its lanes are columns
  Index bundle;        // spans that share a tile
  Index parts;         // runs of tiles, each with its own sums of the weights' gradients
  int threads;
  Index* workspace_bytes;  // receives how many were used
};

struct GroupedForward : Grouped {
  Images<float> y;
};

struct GroupedBackward : Grouped {
  Images<const float> grad;
  Images<float> grad_x, grad_weight[2], grad_bias[2];
};

// A max-pool's square window.
struct Window {
  Index size, stride, padding;
};

struct PoolForward {
  Images<const float> x;
  Window window;
  Images<float> y;
  Images<std::uint8_t> argmax;  // channels last
  int threads;
};

struct PoolBackward {
  Images<const float> grad;
  Images<const std::uint8_t> argmax;
  Window window;
  Images<float> grad_x;
  int threads;
};

// The arguments that both passes of a convolution and max-pool on uint8 frames take.
struct Stem {
  Images<const std::uint8_t> frames;  // channels last and dense
  Axis rows, columns;
  Window window;
  int threads;
};

struct StemForward : Stem {
  Images<const float> weight;
  const float* bias;
  Images<float> y;
  Images<std::uint8_t> argmax;
};

// The batch is cut into `parts` runs of frames; the caller adds up their gradients.
struct StemBackward : Stem {
  Images<const float> grad;
  Images<const std::uint8_t> argmax;
  Index parts;
  Images<float> grad_weight;  // [parts · channels, 3, K, K]
  float* grad_bias;           // [parts · channels]
};

// out = a·b + addend. Matrices are [1, columns, 1, rows].
struct Matmul {
  Images<const float> a, b, addend;
  Images<float> out;
  int threads;
};

// The entry points of one instruction set.
struct Kernels {
  const char* name;
  int lanes;
  void (*conv_forward)(const ConvForward&);
  void (*conv_backward)(const ConvBackward&);
  void (*direct_forward)(const ConvForward&);
  void (*direct_backward)(const ConvBackward&);
  void (*grouped_forward)(const GroupedForward&);
  void (*grouped_backward)(const GroupedBackward&);
  void (*pool_forward)(const PoolForward&);
  void (*pool_backward)(const PoolBackward&);
  void (*stem_forward)(const StemForward&);
  void (*stem_backward)(const StemBackward&);
  void (*matmul)(const Matmul&);
};

}  // namespace bconv
