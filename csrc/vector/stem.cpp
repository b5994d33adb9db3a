// y = max_pool((frames / 255) ∗ W + bias), and the gradients of W and bias.
//
// A thread takes a frame from its bytes to its pooled map alone, one plane at a time, so the
// full-size map lives in L2. Three colours would leave most lanes idle, so a frame's transform
// has a lane for each colour of each tile. With so few channels a column's product is made just
// before it is inverted, or just after it is transformed.
#include "arena.h"
#include "entry.h"
#include "filters.h"
#include "pool.h"
#include "tiles.h"

namespace bconv::BCONV_ISA {
namespace {

constexpr float kByteScale = 1.0f / 255;

// One colour of one tile, in a frame's spectra.
struct LaneSpectrum {
  const float* data;
  float re(Index bin) const { return data[bin * 2 * kLanes]; }
  float im(Index bin) const { return data[bin * 2 * kLanes + kLanes]; }
};

class StemPass {
 protected:
  StemPass(const Stem& stem, Index channels, Index filter_height, Index filter_width)
      : stem_(stem),
        height_(stem.frames.height),
        width_(stem.frames.width),
        vectors_(vectors_for(channels)),
        bins_(bins_of(stem.rows.transform, stem.columns.transform)),
        scale_(kByteScale / float(stem.rows.transform * stem.columns.transform)),
        tiling_{1,
                {stem.rows, height_, height_, filter_height},
                {stem.columns, width_, width_, filter_width}},
        frame_planes_(vectors_for(tiling_.per_image() * kFrameChannels)) {}

  void reserve(Arena& arena) {
    scratch_.reserve(arena, stem_.threads,
                     Transform::scratch_size(stem_.rows.transform, stem_.columns.transform, 1));
    frames_.reserve(arena, stem_.threads, frame_planes_ * bins_);
    maps_.reserve(arena, stem_.threads, height_ * width_);
  }

  Transform my_transform() const {
    return {stem_.rows.transform, stem_.columns.transform, 1, scratch_.mine()};
  }

  // Filters' spectra are laid out [vector][bin][colour].
  Index filters_size() const { return vectors_ * bins_ * kFrameChannels; }
  Spectra filters_of(Complex* filters, Index vector, Index colour = 0) const {
    return {filters + vector * bins_ * kFrameChannels + colour, 1, kFrameChannels};
  }

  void transform_frame(Transform& transform, Index image) const {
    const Images<const std::uint8_t>& frames = stem_.frames;
    for (Index plane = 0; plane < frame_planes_; ++plane) {
      const Index first_lane = plane * kLanes, first_tile = first_lane / kFrameChannels;
      const Index tiles =
          min(ceil_div(first_lane + kLanes, kFrameChannels), tiling_.per_image()) - first_tile;
      constexpr Index kMostTiles = kLanes / kFrameChannels + 2;
      Tile in_plane[kMostTiles];
      for (Index t = 0; t < tiles; ++t) in_plane[t] = tiling_[first_tile + t];

      const Spectra to{frames_.mine() + plane * bins_, bins_, 1};
      transform.forward(1, {0, transform.height}, to, [&](Index position, Lines lines) {
        std::uint8_t bytes[kLargestTransform][kMostTiles * kFrameChannels] = {};
        for (Index t = 0; t < tiles; ++t) {
          const Span rows = in_plane[t].rows, columns = in_plane[t].columns;
          const Index i = position - rows.input_position;
          if (i < 0 || i >= rows.inputs) continue;
          const std::uint8_t* from =
              start_of(frames, {image, 0, rows.first_input + i, columns.first_input, 0});
          for (Index j = 0; j < columns.inputs; ++j) {
            std::memcpy(&bytes[columns.input_position + j][t * kFrameChannels],
                        from + j * kFrameChannels, kFrameChannels);
          }
        }
        for (Index j = 0; j < transform.width; ++j) {
          const IntVec pixel = load_bytes(&bytes[j][first_lane % kFrameChannels], kLanes);
          lines(0)[j] = __builtin_convertvector(pixel, Vec);
        }
      });
    }
  }

  void find_colours(const Tile& tile, LaneSpectrum (&colours)[kFrameChannels]) const {
    for (Index colour = 0; colour < kFrameChannels; ++colour) {
      const Index lane = tile.number * kFrameChannels + colour;
      const Complex* plane = frames_.mine() + lane / kLanes * bins_;
      colours[colour] = {reinterpret_cast<const float*>(plane) + lane % kLanes};
    }
  }

  // sum + x̂·conj(z)
  static BCONV_INLINE Complex add_product(Complex sum, LaneSpectrum x, Index bin, Complex z) {
    return {sum.re + x.re(bin) * z.re + x.im(bin) * z.im,
            sum.im + x.im(bin) * z.re - x.re(bin) * z.im};
  }

  Vec* map_row(const Tile& tile, Index i) const {
    return maps_.mine() + (tile.rows.first_output + i) * width_ + tile.columns.first_output;
  }

  const Stem& stem_;
  const Index height_, width_, vectors_, bins_;
  const float scale_;
  const Tiling tiling_;
  const Index frame_planes_;
  PerThread<Complex> scratch_, frames_;
  PerThread<Vec> maps_;
};

class StemForwardPass : StemPass {
 public:
  explicit StemForwardPass(const StemForward& args)
      : StemPass(args, args.weight.count, args.weight.height, args.weight.width), args_(args) {
    Arena::build([&](Arena& arena) {
      reserve(arena);
      rings_.reserve(arena, args.threads, ring_size(args.y.width));
      filters_ = arena.take<Complex>(filters_size());
    });
  }

  void run() const {
    Transform transform = my_transform();
#pragma omp for schedule(static)
    for (Index unit = 0; unit < vectors_ * kFrameChannels; ++unit) {
      const Index vector = unit / kFrameChannels, colour = unit % kFrameChannels;
      transform_filters(transform, with_outputs_along_lanes(args_.weight), {colour, vector, 1},
                        {1, 1}, scale_, filters_of(filters_, vector, colour));
    }
    // With fewer frames than threads, several threads share out one frame's planes.
    const Index parts = min(vectors_, max(1, args_.threads / max(1, args_.frames.count)));
#pragma omp for schedule(dynamic) nowait
    for (Index unit = 0; unit < args_.frames.count * parts; ++unit) {
      const Index image = unit / parts;
      transform_frame(transform, image);
      for (Index vector = unit % parts; vector < vectors_; vector += parts) {
        for (Index t = 0; t < tiling_.per_image(); ++t) convolve(transform, tiling_[t], vector);
        pool({image, vector});
      }
    }
    finish_streams();
  }

 private:
  void convolve(Transform& transform, const Tile& tile, Index vector) const {
    LaneSpectrum colours[kFrameChannels];
    find_colours(tile, colours);
    const Complex* filters = filters_of(filters_, vector).data;
    for (Index column = 0; column < transform.columns(); ++column) {
      const Index first = transform.first_bin(column), end = transform.first_bin(column + 1);
      Complex products[kLargestTransform + 2];
      for (Index bin = first; bin < end; ++bin) {
        Complex sum{};
        unroll<kFrameChannels>([&](int colour) BCONV_INLINE_LAMBDA {
          sum = add_product(sum, colours[colour], bin, filters[bin * kFrameChannels + colour]);
        });
        products[bin - first] = sum;
      }
      transform.inverse_column(0, column, products, 1);
    }
    transform.inverse_rows(1, {0, tile.rows.outputs}, [&](Index i, Lines lines) {
      Vec* to = map_row(tile, i);
      const Line line = lines(0);
      for (Index j = 0, length = tile.columns.outputs; j < length; ++j) to[j] = line[j];
    });
  }

  // Only a non-finite weight can make a NaN, and it fills the plane, so none needs looking for.
  void pool(PlaneId id) const {
    const Vec* map = maps_.mine();
    const auto row_at = [&](Index row) { return map + row * width_; };
    const Vec bias =
        load(args_.bias + id.vector * kLanes, lanes_in_use(args_.y.channels, id.vector));
    PooledPlane<false>(height_, width_, args_.window, id, rings_.mine())
        .forward(row_at, bias, args_.y, args_.argmax);
  }

  const StemForward& args_;
  PerThread<Winner> rings_;
  Complex* filters_;
};

class StemBackwardPass : StemPass {
 public:
  explicit StemBackwardPass(const StemBackward& args)
      : StemPass(args, args.grad.channels, args.grad_weight.height, args.grad_weight.width),
        args_(args) {
    Arena::build([&](Arena& arena) {
      reserve(arena);
      sums_.reserve(arena, args.threads, filters_size());
    });
  }

  void run() const {
    Transform transform = my_transform();
#pragma omp for schedule(dynamic) nowait
    for (Index part = 0; part < args_.parts; ++part) run_part(transform, part);
  }

 private:
  void run_part(Transform& transform, Index part) const {
    const Index channels = args_.grad.channels, images = args_.frames.count;
    Complex* const sums = sums_.mine();
    float* const grad_bias = args_.grad_bias + part * channels;
    std::memset(static_cast<void*>(sums), 0, filters_size() * sizeof(Complex));
    std::memset(grad_bias, 0, channels * sizeof(float));

    const Index end = images * (part + 1) / args_.parts;
    for (Index image = images * part / args_.parts; image < end; ++image) {
      transform_frame(transform, image);
      for (Index vector = 0; vector < vectors_; ++vector) {
        const Vec total = unpool(args_.grad, args_.argmax, args_.window, {image, vector}, height_,
                                 width_, maps_.mine());
        float* const biases = grad_bias + vector * kLanes;
        const int lanes = lanes_in_use(channels, vector);
        store(biases, load(biases, lanes) + total, lanes);
        for (Index t = 0; t < tiling_.per_image(); ++t) {
          correlate(transform, tiling_[t], filters_of(sums, vector).data);
        }
      }
    }

    Images<float> grad_weight = args_.grad_weight;
    grad_weight.data = start_of(grad_weight, {part * channels, 0, 0, 0, 0});
    grad_weight.count = channels;
    for (Index vector = 0; vector < vectors_; ++vector) {
      for (Index colour = 0; colour < kFrameChannels; ++colour) {
        recover_filters(transform, with_outputs_along_lanes(grad_weight), {colour, vector, 1},
                        {1, 1}, scale_, filters_of(sums, vector, colour));
      }
    }
  }

  void correlate(Transform& transform, const Tile& tile, Complex* sums) const {
    LaneSpectrum colours[kFrameChannels];
    find_colours(tile, colours);
    transform.forward_rows(1, {0, tile.rows.outputs}, [&](Index i, Lines lines) {
      const Vec* from = map_row(tile, i);
      const Line line = lines(0);
      for (Index j = 0, length = tile.columns.outputs; j < length; ++j) line[j] = from[j];
    });
    for (Index column = 0; column < transform.columns(); ++column) {
      const Index first = transform.first_bin(column), end = transform.first_bin(column + 1);
      Complex grad[kLargestTransform + 2];
      transform.forward_column(0, column, grad, 1);
      for (Index bin = first; bin < end; ++bin) {
        unroll<kFrameChannels>([&](int colour) BCONV_INLINE_LAMBDA {
          Complex& sum = sums[bin * kFrameChannels + colour];
          sum = add_product(sum, colours[colour], bin, grad[bin - first]);
        });
      }
    }
  }

  const StemBackward& args_;
  PerThread<Complex> sums_;
};

}  // namespace

void stem_forward(const StemForward& args) {
  const StemForwardPass pass(args);
#pragma omp parallel num_threads(args.threads)
  pass.run();
}

void stem_backward(const StemBackward& args) {
  const StemBackwardPass pass(args);
#pragma omp parallel num_threads(args.threads)
  pass.run();
}

}  // namespace bconv::BCONV_ISA
