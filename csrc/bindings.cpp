// The module bconv._cpu. Arrays arrive by DLPack and are never converted. Users' mistakes are
// named in Python; the checks here make sure that no call at all can reach outside an array.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "dispatch.h"
#include "filter_cache.h"
#include "memory.h"
#include "threads.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace bconv {
namespace {

// Its dtype is checked by `images`, since floats may also be bfloat16.
using Array = nb::ndarray<nb::ndim<4>, nb::device::cpu>;
using Bias = nb::ndarray<nb::ndim<1>, nb::device::cpu>;
template <class T>
using Flat = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Maybe = std::optional<T>;
using Shape = std::array<Index, 4>;
using AxisTuple = std::array<Index, 5>;
// direct, groups, block, teams, banded, a chunk's rows and columns, whether filters are reused,
// gate, whether bfloat16 is multiplied in pairs
using Schedule = std::array<Index, 10>;
using WindowTuple = std::array<Index, 3>;

// A result this large would leave the caches before its next use anyway.
constexpr std::size_t kStreamedBytes = std::size_t{2} << 20;
constexpr Index kLargestChunk = 256;
// Of a tile, a filter, the padding and a group. It keeps the sizes of buffers from overflowing.
constexpr Index kLargestGroupedSide = 4096;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("bconv._cpu: bad ") + what);
}

template <class T>
Shape shape_of(const Images<T>& a) {
  return {a.count, a.channels, a.height, a.width};
}

// Missing axes come last, and have length 1.
template <class T, class... Traits>
Images<T> images(const nb::ndarray<Traits...>& array, const char* name) {
  using Element = std::remove_const_t<T>;
  constexpr nb::dlpack::dtype kBfloat16{std::uint8_t(nb::dlpack::dtype_code::Bfloat), 16, 1};
  const bool bfloat16 = std::is_same_v<Element, float> && array.dtype() == kBfloat16;
  require(array.data() && array.size() > 0 && (bfloat16 || array.dtype() == nb::dtype<Element>()),
          name);
  const auto size = [&](std::size_t axis) {
    return axis < array.ndim() ? Index(array.shape(axis)) : 1;
  };
  // An axis of length 1 may carry any stride; 1 leads to the fast loops.
  const auto stride = [&](int axis) { return size(axis) == 1 ? 1 : Index(array.stride(axis)); };
  return {static_cast<T*>(array.data()),
          size(0),
          size(1),
          size(2),
          size(3),
          stride(0),
          stride(1),
          stride(2),
          stride(3),
          bfloat16,
          array.nbytes() >= kStreamedBytes};
}

template <class T, class Kind = Array>
Images<T> images(const Maybe<std::type_identity_t<Kind>>& array, Shape shape, const char* name) {
  if (!array) return {};
  const Images<T> result = images<T>(*array, name);
  require(shape_of(result) == shape, name);
  return result;
}

// One of several equal parts, along the channels or along the first axis.
template <class T>
Images<T> part_of(Images<T> whole, Index part, Index parts, bool of_channels) {
  Index& size = of_channels ? whole.channels : whole.count;
  require(size % parts == 0, "number of groups or branches");
  size /= parts;
  const Index offset = part * size * (of_channels ? whole.channel_stride : whole.image_stride);
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  if (whole.data) {
    whole.data =
        reinterpret_cast<T*>(reinterpret_cast<Byte*>(whole.data) + offset * element_bytes(whole));
  }
  return whole;
}

// The branches lie side by side along the channels.
template <class T>
void split_branches(Images<T>* to, const Maybe<Array>& array, int branches, Shape shape) {
  shape[1] *= branches;
  const Images<T> whole = images<T>(array, shape, "branches");
  for (int i = 0; i < branches; ++i) to[i] = part_of(whole, i, branches, true);
}

template <class T>
T* flat(const Maybe<Flat<T>>& array, Index size, const char* name) {
  if (!array) return nullptr;
  require(Index(array->size()) == size, name);
  return array->data();
}

Axis checked_axis(AxisTuple values, Index taps, bool direct = false) {
  const Axis axis{values[0], values[1], values[2], values[3], values[4]};
  const auto size = axis.transform;
  require(1 <= size && size <= kLargestTransform, "tile size");
  require(1 <= axis.step && axis.step <= axis.transform && axis.padding >= 0, "tile");
  require(1 <= axis.stride && axis.stride <= kLargestTransform &&
              (axis.step - 1) * axis.stride < axis.transform,
          "stride");
  require(1 <= axis.dilation && (taps - 1) * axis.dilation < axis.transform, "filter size");
  const auto phase =
      std::count(std::begin(kTransformSizes), std::end(kTransformSizes), size / axis.stride);
  require(direct || (phase && size % axis.stride == 0), "tile size");
  require(direct || (taps >= axis.stride && std::gcd(axis.stride, axis.dilation) == 1), "phases");
  // Only a transform wraps around.
  require(!direct || (axis.step - 1) * axis.stride + (taps - 1) * axis.dilation < size, "halo");
  return axis;
}

Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
Index tiles_along(const Axis& axis, Index outputs) { return ceil_div(outputs, axis.step); }

int checked_threads(int threads) {
  require(threads >= 1, "thread count");
  return threads;
}

// The direct kernels read a weight as a matrix, in either memory format.
template <class T>
void require_dense(const Images<T>& w, bool channels_last) {
  const auto is = [](Index size, Index stride, Index dense) {
    return size == 1 || stride == dense;
  };
  const Index tap = channels_last ? w.channels : 1, taps = w.height * w.width;
  require(
      !w.data || (is(w.count, w.image_stride, w.channels * taps) &&
                  is(w.channels, w.channel_stride, channels_last ? 1 : taps) &&
                  is(w.height, w.row_stride, w.width * tap) && is(w.width, w.column_stride, tap)),
      "layout of weights");
}

// Fills in what both passes share.
void describe(Convolution& conv, const Array& x, const Array& u, const Maybe<Array>& v,
              Shape output, AxisTuple rows, AxisTuple columns, Schedule schedule, int threads) {
  const Index direct = schedule[0], groups = schedule[1];
  require(groups >= 1, "number of groups");
  conv.x = images<const float>(x, "x");
  conv.branches = v ? 2 : 1;
  require(0 <= schedule[8] && schedule[8] < Index(Gate::kCount), "gate");
  conv.gate = Gate(schedule[8]);
  const Shape filter{output[1], conv.x.channels / groups, Index(u.shape(2)), Index(u.shape(3))};
  conv.weight[0] = images<const float>(u, filter, "weights");
  conv.weight[1] = images<const float>(v, filter, "weights");
  for (int i = 0; direct && i < conv.branches; ++i) {
    require_dense(conv.weight[i], conv.weight[0].channel_stride == 1);
    require(conv.weight[i].bfloat16 == conv.weight[0].bfloat16, "dtype of weights");
  }
  conv.rows = checked_axis(rows, filter[2], direct);
  conv.columns = checked_axis(columns, filter[3], direct);
  const Index tiles =
      conv.x.count * tiles_along(conv.rows, output[2]) * tiles_along(conv.columns, output[3]);
  require(output[0] == conv.x.count, "batch size");
  conv.block = schedule[2];
  conv.teams = schedule[3];
  conv.banded = schedule[4];
  require(1 <= conv.block && conv.block <= tiles, "block");
  require(
      1 <= conv.teams && conv.teams <= std::min<Index>(threads, conv.banded ? tiles : conv.x.count),
      "teams");
  conv.chunk = {schedule[5], schedule[6]};
  const auto in_range = [](Index planes) { return 1 <= planes && planes <= kLargestChunk; };
  require(!conv.chunk.rows || (!direct && conv.teams == 1 && in_range(conv.chunk.rows) &&
                               in_range(conv.chunk.columns)),
          "chunk");
  if (schedule[9]) {
    const auto& [u, v] = conv.weight;
    require(direct && conv.x.bfloat16 && u.bfloat16 && (!v.data || v.bfloat16), "dtype for pairs");
    require_dense(u, false);
    static const bool has_instruction = processor().has_bfloat16_dot;
    conv.factors = has_instruction ? Factors::kPairs : Factors::kEmulatedPairs;
  }
  conv.threads = checked_threads(threads);
}

Window checked_window(WindowTuple values, Index height, Index width, Shape pooled) {
  const Window window{values[0], values[1], values[2]};
  require(1 <= window.size && window.size <= kLargestPoolWindow && window.stride >= 1 &&
              0 <= window.padding && 2 * window.padding <= window.size,
          "pooling window");
  const auto fits = [&](Index inputs, Index outputs) {
    const Index room = inputs + 2 * window.padding - window.size;
    return room >= 0 && outputs == room / window.stride + 1;
  };
  require(fits(height, pooled[2]) && fits(width, pooled[3]), "pooled size");
  require((height + kLargestPoolWindow) * width < INT32_MAX - kLargestPoolWindow, "map size");
  return window;
}

template <class T>
Images<T> checked_argmax(const Maybe<Array>& array, Shape pooled) {
  const Images<T> argmax = images<T>(array, pooled, "argmax");
  require(!array || argmax.channel_stride == 1, "argmax layout");
  return argmax;
}

void describe(Stem& stem, const Array& frames, Shape filter, Shape pooled, AxisTuple rows,
              AxisTuple columns, WindowTuple window, int threads) {
  stem.frames = images<const std::uint8_t>(frames, "frames");
  require(stem.frames.channels == kFrameChannels && stem.frames.channel_stride == 1 &&
              (stem.frames.width == 1 || stem.frames.column_stride == kFrameChannels) &&
              stem.frames.count == pooled[0],
          "frames");
  require(filter[1] == kFrameChannels, "filter");
  stem.rows = checked_axis(rows, filter[2]);
  stem.columns = checked_axis(columns, filter[3]);
  require(stem.rows.stride == 1 && stem.columns.stride == 1, "stride");
  require(stem.rows.padding < filter[2] && stem.columns.padding < filter[3], "padding");
  require((stem.frames.height + kLargestTransform) * (stem.frames.width + 2 * kLargestTransform) <
              INT32_MAX / kFrameChannels,
          "map size");
  stem.window = checked_window(window, stem.frames.height, stem.frames.width, pooled);
  stem.threads = checked_threads(threads);
}

template <class Args>
void launch(void (*kernel)(const Args&), const Args& args) {
  nb::gil_scoped_release unlocked;
  kernel(args);
}

// Narrows a convolution's arguments to those of one group.
struct OneGroup {
  Index number, groups;

  void maps(auto&... each) const { ((each = part_of(each, number, groups, true)), ...); }
  void banks(auto&... each) const { ((each = part_of(each, number, groups, false)), ...); }
  void biases(auto& pair, Index outputs) const {
    for (auto& bias : pair) bias = bias ? bias + number * outputs : nullptr;
  }
};

void conv_forward(const std::string& isa, int threads, AxisTuple rows, AxisTuple columns,
                  Schedule schedule, Array x, Array u, Maybe<Array> v,
                  Maybe<Flat<const float>> bias_u, Maybe<Flat<const float>> bias_v,
                  Maybe<Array> addend, Array y, Maybe<Array> saved) {
  ConvForward args{};
  args.reuse_filters = schedule[7];
  args.y = images<float>(y, "y");
  const Shape output = shape_of(args.y);
  describe(args, x, u, v, output, rows, columns, schedule, threads);
  args.bias[0] = flat(bias_u, output[1], "bias");
  args.bias[1] = flat(bias_v, output[1], "bias");
  args.addend = images<const float>(addend, output, "addend");
  split_branches(args.saved, saved, args.branches, output);
  const Kernels& kernels = kernels_named(isa);
  for (OneGroup group{0, schedule[1]}; group.number < group.groups; ++group.number) {
    ConvForward part = args;
    group.maps(part.x, part.addend, part.y, part.saved[0], part.saved[1]);
    group.banks(part.weight[0], part.weight[1]);
    group.biases(part.bias, part.y.channels);
    launch(schedule[0] ? kernels.direct_forward : kernels.conv_forward, part);
  }
}

// It computes both branches' gradients or neither's.
void conv_backward(const std::string& isa, int threads, AxisTuple rows, AxisTuple columns,
                   Schedule schedule, Array x, Array u, Maybe<Array> v, Array grad,
                   Maybe<Array> saved, Maybe<Array> addend, Maybe<Array> grad_x,
                   Maybe<Array> grad_u, Maybe<Array> grad_v, Maybe<Flat<float>> grad_bias_u,
                   Maybe<Flat<float>> grad_bias_v) {
  ConvBackward args{};
  args.grad = images<const float>(grad, "grad");
  const Shape output = shape_of(args.grad);
  describe(args, x, u, v, output, rows, columns, schedule, threads);
  split_branches(args.saved, saved, args.branches, output);
  require(saved || (!v && args.gate == Gate::kNone), "branches");
  args.addend = images<const float>(addend, shape_of(args.x), "addend");
  args.grad_x = images<float>(grad_x, shape_of(args.x), "grad_x");
  if (args.addend.data == args.grad_x.data) args.grad_x.streamed = false;
  require(bool(grad_v) == (v && grad_u) && bool(grad_bias_v) == (v && grad_bias_u), "gradients");
  args.grad_weight[0] = images<float>(grad_u, shape_of(args.weight[0]), "grad_weights");
  args.grad_weight[1] = images<float>(grad_v, shape_of(args.weight[0]), "grad_weights");
  args.grad_bias[0] = flat<float>(grad_bias_u, output[1], "grad_biases");
  args.grad_bias[1] = flat<float>(grad_bias_v, output[1], "grad_biases");
  // A band must be high enough to keep its neighbours' tiles apart.
  const Index reach = tiles_along(args.rows, ceil_div(args.rows.transform, args.rows.stride));
  require(!args.banded || 2 * args.teams * std::max<Index>(1, reach - 1) <=
                              args.x.count * tiles_along(args.rows, output[2]),
          "bands");
  for (const auto& sums : args.grad_weight) {
    require(!sums.bfloat16, "dtype of grad_weights");
    if (schedule[0]) require_dense(sums, args.weight[0].channel_stride == 1);
  }
  const Kernels& kernels = kernels_named(isa);
  for (OneGroup group{0, schedule[1]}; group.number < group.groups; ++group.number) {
    ConvBackward part = args;
    group.maps(part.x, part.grad, part.saved[0], part.saved[1], part.addend, part.grad_x);
    group.banks(part.weight[0], part.weight[1], part.grad_weight[0], part.grad_weight[1]);
    group.biases(part.grad_bias, part.grad.channels);
    launch(schedule[0] ? kernels.direct_backward : kernels.conv_backward, part);
  }
}

// A tile's outputs, the padding, the dilation and the stride.
using GroupedAxis = std::array<Index, 4>;
// groups, gate, span, bundle, parts
using GroupedSchedule = std::array<Index, 5>;

Axis checked_axis(GroupedAxis values, Index inputs, Index taps, Index outputs) {
  const auto [step, padding, dilation, stride] = values;
  const auto in_range = [](Index size) { return 1 <= size && size <= kLargestGroupedSide; };
  require(in_range(step) && in_range(stride) && in_range(step * stride), "tile");
  require(in_range(taps) && in_range(dilation) && in_range((taps - 1) * dilation + 1),
          "filter size");
  require(0 <= padding && padding <= kLargestGroupedSide, "padding");
  const Index room = inputs + 2 * padding - (taps - 1) * dilation - 1;
  require(room >= 0 && outputs == room / stride + 1, "output size");
  return {0, step, padding, dilation, stride};
}

void describe(Grouped& conv, const Array& x, const Array& u, const Maybe<Array>& v,
              const Maybe<Bias>& bias_u, const Maybe<Bias>& bias_v, Shape output, GroupedAxis rows,
              GroupedAxis columns, GroupedSchedule schedule, int threads, int lanes) {
  const auto [groups, gate, span, bundle, parts] = schedule;
  conv.x = images<const float>(x, "x");
  require(output[0] == conv.x.count, "batch size");
  require(groups >= 1 && conv.x.channels % groups == 0 && output[1] % groups == 0 &&
              std::max(conv.x.channels, output[1]) / groups <= kLargestGroupedSide,
          "number of groups");
  require(0 <= gate && gate < Index(Gate::kCount), "gate");
  const Shape filter{output[1], conv.x.channels / groups, Index(u.shape(2)), Index(u.shape(3))};
  conv.weight[0] = images<const float>(u, filter, "weights");
  conv.weight[1] = images<const float>(v, filter, "weights");
  conv.bias[0] = images<const float, Bias>(bias_u, {output[1], 1, 1, 1}, "bias");
  conv.bias[1] = images<const float, Bias>(bias_v, {output[1], 1, 1, 1}, "bias");
  conv.rows = checked_axis(rows, conv.x.height, filter[2], output[2]);
  conv.columns = checked_axis(columns, conv.x.width, filter[3], output[3]);
  require((span > 1 || conv.columns.stride <= 2) && 1 <= bundle && bundle <= kLargestChunk &&
              1 <= parts && parts <= checked_threads(threads),
          "schedule");
  require(1 <= span && span <= lanes && lanes % span == 0, "span");
  conv.branches = v ? 2 : 1;
  conv.gate = Gate(gate);
  conv.groups = groups;
  conv.span = span;
  conv.bundle = bundle;
  conv.parts = parts;
  conv.threads = threads;
}

// Returns the bytes of workspace that it used.
template <class Args>
Index launch_grouped(void (*kernel)(const Args&), Args args) {
  Index bytes = 0;
  args.workspace_bytes = &bytes;
  launch(kernel, args);
  return bytes;
}

Index grouped_forward(const std::string& isa, int threads, GroupedAxis rows, GroupedAxis columns,
                      GroupedSchedule schedule, Array x, Array u, Maybe<Array> v,
                      Maybe<Bias> bias_u, Maybe<Bias> bias_v, Maybe<Array> addend, Array y) {
  GroupedForward args{};
  args.y = images<float>(y, "y");
  const Kernels& kernels = kernels_named(isa);
  describe(args, x, u, v, bias_u, bias_v, shape_of(args.y), rows, columns, schedule, threads,
           kernels.lanes);
  args.addend = images<const float>(addend, shape_of(args.y), "addend");
  return launch_grouped(kernels.grouped_forward, args);
}

Index grouped_backward(const std::string& isa, int threads, GroupedAxis rows, GroupedAxis columns,
                       GroupedSchedule schedule, Array x, Array u, Maybe<Array> v,
                       Maybe<Bias> bias_u, Maybe<Bias> bias_v, Maybe<Array> addend, Array grad,
                       Maybe<Array> grad_x, Maybe<Array> grad_u, Maybe<Array> grad_v,
                       Maybe<Bias> grad_bias_u, Maybe<Bias> grad_bias_v) {
  GroupedBackward args{};
  args.grad = images<const float>(grad, "grad");
  const Kernels& kernels = kernels_named(isa);
  describe(args, x, u, v, bias_u, bias_v, shape_of(args.grad), rows, columns, schedule, threads,
           kernels.lanes);
  require(v || !(grad_v || grad_bias_v), "gradients");
  const Shape filter = shape_of(args.weight[0]), bias{filter[0], 1, 1, 1};
  args.addend = images<const float>(addend, shape_of(args.x), "addend");
  args.grad_x = images<float>(grad_x, shape_of(args.x), "grad_x");
  args.grad_weight[0] = images<float>(grad_u, filter, "grad_weights");
  args.grad_weight[1] = images<float>(grad_v, filter, "grad_weights");
  args.grad_bias[0] = images<float, Bias>(grad_bias_u, bias, "grad_biases");
  args.grad_bias[1] = images<float, Bias>(grad_bias_v, bias, "grad_biases");
  return launch_grouped(kernels.grouped_backward, args);
}

template <class Full, class Pooled>
Window pooling_between(const Images<Full>& full, const Images<Pooled>& pooled, WindowTuple window) {
  require(full.count == pooled.count && full.channels == pooled.channels, "pooled shape");
  return checked_window(window, full.height, full.width, shape_of(pooled));
}

void pool_forward(const std::string& isa, int threads, WindowTuple window, Array x, Array y,
                  Maybe<Array> argmax) {
  PoolForward args{};
  args.x = images<const float>(x, "x");
  args.y = images<float>(y, "y");
  args.window = pooling_between(args.x, args.y, window);
  args.argmax = checked_argmax<std::uint8_t>(argmax, shape_of(args.y));
  args.threads = checked_threads(threads);
  launch(kernels_named(isa).pool_forward, args);
}

void pool_backward(const std::string& isa, int threads, WindowTuple window, Array grad,
                   Array argmax, Array grad_x) {
  PoolBackward args{};
  args.grad = images<const float>(grad, "grad");
  args.grad_x = images<float>(grad_x, "grad_x");
  args.window = pooling_between(args.grad_x, args.grad, window);
  args.argmax = checked_argmax<const std::uint8_t>(argmax, shape_of(args.grad));
  args.threads = checked_threads(threads);
  launch(kernels_named(isa).pool_backward, args);
}

void stem_forward(const std::string& isa, int threads, AxisTuple rows, AxisTuple columns,
                  WindowTuple window, Array frames, Array weight, Flat<const float> bias, Array y,
                  Maybe<Array> argmax) {
  StemForward args{};
  args.weight = images<const float>(weight, "weight");
  args.y = images<float>(y, "y");
  describe(args, frames, shape_of(args.weight), shape_of(args.y), rows, columns, window, threads);
  require(args.weight.count == args.y.channels, "weight");
  args.bias = flat<const float>(bias, args.y.channels, "bias");
  args.argmax = checked_argmax<std::uint8_t>(argmax, shape_of(args.y));
  launch(kernels_named(isa).stem_forward, args);
}

void stem_backward(const std::string& isa, int threads, AxisTuple rows, AxisTuple columns,
                   WindowTuple window, Array frames, Array grad, Array argmax, Array grad_weight,
                   Flat<float> grad_bias) {
  StemBackward args{};
  args.grad = images<const float>(grad, "grad");
  args.grad_weight = images<float>(grad_weight, "grad_weight");
  describe(args, frames, shape_of(args.grad_weight), shape_of(args.grad), rows, columns, window,
           threads);
  args.argmax = checked_argmax<const std::uint8_t>(argmax, shape_of(args.grad));
  require(args.grad_weight.count % args.grad.channels == 0, "grad_weight");
  args.parts = args.grad_weight.count / args.grad.channels;
  args.grad_bias = flat<float>(grad_bias, args.grad_weight.count, "grad_bias");
  launch(kernels_named(isa).stem_backward, args);
}

template <class T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;

template <class T>
Images<T> matrix(const Matrix<T>& array, std::size_t rows, std::size_t columns, const char* name) {
  require(array.data() && array.size() > 0 && array.shape(0) == rows && array.shape(1) == columns,
          name);
  return {array.data(), 1, Index(columns), 1, Index(rows), 0, array.stride(1), 0, array.stride(0)};
}

void matmul(const std::string& isa, int threads, Matrix<const float> a, Matrix<const float> b,
            Maybe<Matrix<const float>> addend, Matrix<float> out) {
  const std::size_t rows = a.shape(0), depth = a.shape(1), columns = b.shape(1);
  const Matmul args{matrix(a, rows, depth, "a"), matrix(b, depth, columns, "b"),
                    addend ? matrix(*addend, rows, columns, "addend") : Images<const float>{},
                    matrix(out, rows, columns, "out"), checked_threads(threads)};
  launch(kernels_named(isa).matmul, args);
}

void run_on_threads(int threads, nb::callable work) {
  checked_threads(threads);
  nb::gil_scoped_release unlocked;
  parallel(threads, [&] {
    nb::gil_scoped_acquire locked;
    try {
      work();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(work);
    }
  });
}

}  // namespace
}  // namespace bconv

NB_MODULE(_cpu, m) {
  using namespace bconv;
  const nb::str torch_library(nb::module_::import_("torch._C").attr("__file__"));
  if (!share_threads_with(torch_library.c_str())) {
    throw nb::import_error("this build of torch has no OpenMP runtime to share");
  }

  nb::dict lanes;
  for (const Kernels* kernels : available_kernels()) lanes[kernels->name] = kernels->lanes;
  m.attr("LANES") = lanes;
  m.attr("TRANSFORM_SIZES") =
      std::vector<int>(std::begin(kTransformSizes), std::end(kTransformSizes));
  m.attr("LARGEST_GROUPED_SIDE") = kLargestGroupedSide;
  const Processor cpu = processor();
  m.attr("IS_AMD") = cpu.is_amd;
  m.attr("HAS_BFLOAT16_DOT") = cpu.has_bfloat16_dot;
  m.attr("HAS_MATRIX_UNIT") = cpu.has_matrix_unit;

  // A converted copy of an output would swallow the result.
  const auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  m.def("conv_forward", conv_forward, "isa"_a, "threads"_a, "rows"_a, "columns"_a, "schedule"_a,
        exact("x"), exact("u"), exact("v").none(), exact("bias_u").none(), exact("bias_v").none(),
        exact("addend").none(), exact("y"), exact("saved").none());
  m.def("conv_backward", conv_backward, "isa"_a, "threads"_a, "rows"_a, "columns"_a, "schedule"_a,
        exact("x"), exact("u"), exact("v").none(), exact("grad"), exact("saved").none(),
        exact("addend").none(), exact("grad_x").none(), exact("grad_u").none(),
        exact("grad_v").none(), exact("grad_bias_u").none(), exact("grad_bias_v").none());
  m.def("grouped_forward", grouped_forward, "isa"_a, "threads"_a, "rows"_a, "columns"_a,
        "schedule"_a, exact("x"), exact("u"), exact("v").none(), exact("bias_u").none(),
        exact("bias_v").none(), exact("addend").none(), exact("y"));
  m.def("grouped_backward", grouped_backward, "isa"_a, "threads"_a, "rows"_a, "columns"_a,
        "schedule"_a, exact("x"), exact("u"), exact("v").none(), exact("bias_u").none(),
        exact("bias_v").none(), exact("addend").none(), exact("grad"), exact("grad_x").none(),
        exact("grad_u").none(), exact("grad_v").none(), exact("grad_bias_u").none(),
        exact("grad_bias_v").none());
  m.def("pool_forward", pool_forward, "isa"_a, "threads"_a, "window"_a, exact("x"), exact("y"),
        exact("argmax").none());
  m.def("pool_backward", pool_backward, "isa"_a, "threads"_a, "window"_a, exact("grad"),
        exact("argmax"), exact("grad_x"));
  m.def("stem_forward", stem_forward, "isa"_a, "threads"_a, "rows"_a, "columns"_a, "window"_a,
        exact("frames"), exact("weight"), exact("bias"), exact("y"), exact("argmax").none());
  m.def("stem_backward", stem_backward, "isa"_a, "threads"_a, "rows"_a, "columns"_a, "window"_a,
        exact("frames"), exact("grad"), exact("argmax"), exact("grad_weight"), exact("grad_bias"));
  m.def("matmul", matmul, "isa"_a, "threads"_a, exact("a"), exact("b"), exact("addend").none(),
        exact("out"));
  m.def("run_on_threads", run_on_threads, "threads"_a, "work"_a);
  m.def("release_memory", [] {
    release_workspace();
    release_cached_filters();
  });
}
