// y = max_pool((frames / 255) ∗ W + bias).
//
// A thread takes a frame from its bytes to its pooled map alone, one plane at a time, so the
// full-size map lives in L2. Three colours would leave most lanes idle, so a frame's transform
// has a lane for each colour of each tile. With so few channels a column's product is made just
// before it is inverted. Results are checked against their noise as the convolution's are, and each
// transform ends in the bin for that.
#include "arena.h"
#include "entry.h"
#include "filters.h"
#include "pool.h"
#include "row_repair.h"

namespace bconv::BCONV_ISA {
namespace {

constexpr float kByteScale = 1.0f / 255;
// Frames that go through one plane of filters before the next plane evicts it from L2.
constexpr Index kFramesAtOnce = 4;

// The Fourier coefficients of one colour of one tile: one lane of a transformed frame.
struct FourierLane {
  const float* data;
  float re(Index bin) const { return data[bin * 2 * kLanes]; }
  float im(Index bin) const { return data[bin * 2 * kLanes + kLanes]; }
};

class StemForwardPass {
 public:
  explicit StemForwardPass(const StemForward& args)
      : args_(args),
        height_(args.frames.height),
        width_(args.frames.width),
        vectors_(vectors_for(args.weight.count)),
        energy_bin_(bins_of(args.rows.transform, args.columns.transform)),
        bins_(energy_bin_ + 1),
        area_(args.rows.transform * args.columns.transform),
        taps_(args.weight.height * args.weight.width),
        scale_(kByteScale / float(area_)),
        tiling_{args.frames.count,
                {args.rows, height_, height_, args.weight.height},
                {args.columns, width_, width_, args.weight.width}},
        frame_planes_(vectors_for(tiling_.per_image() * kFrameChannels)),
        frames_at_once_(frame_planes_ > 2
                            ? 1
                            : max(1, min(kFramesAtOnce, args.frames.count / (4 * args.threads)))) {
    Arena::build([&](Arena& arena) {
      scratch_.reserve(arena, args.threads,
                       Transform::scratch_size(args.rows.transform, args.columns.transform, 1));
      frames_.reserve(arena, args.threads, frames_at_once_ * frame_planes_ * bins_);
      maps_.reserve(arena, args.threads, height_ * width_);
      rings_.reserve(arena, args.threads, ring_size(args.y.width));
      repairs_.reserve(arena, args.threads, RowRepair::scratch_size(taps_));
      filters_ = arena.take<Complex>(vectors_ * bins_ * kFrameChannels);
    });
  }

  void run() const {
    Transform transform = my_transform();
    for (const Index unit : MyShare(vectors_ * kFrameChannels)) {
      const Index vector = unit / kFrameChannels, colour = unit % kFrameChannels;
      transform_filters(transform, with_outputs_along_lanes(args_.weight), {colour, vector, 1},
                        PhaseTaps(args_.weight, args_.rows, args_.columns, 0), scale_,
                        filters_of(vector, colour));
    }
    barrier();
    RowRepair repair(repairs_.mine());
    // With fewer frames than threads, several threads share out one frame's planes.
    const Index parts = min(vectors_, max(1, args_.threads / max(1, args_.frames.count)));
    const Index units = ceil_div(args_.frames.count, frames_at_once_) * parts;
    for (Index unit; (unit = tickets_.take()) < units;) {
      const Index first = unit / parts * frames_at_once_;
      const Index end = min(first + frames_at_once_, args_.frames.count);
      for (Index image = first; image < end; ++image) transform_frame(transform, image);
      for (Index vector = unit % parts; vector < vectors_; vector += parts) {
        for (Index image = first; image < end; ++image) {
          bool finite = true;
          for (Index t = 0; t < tiling_.per_image(); ++t) {
            finite &= convolve(transform, repair, tiling_[t], {image, vector});
          }
          finite ? pool<false>({image, vector}) : pool<true>({image, vector});
        }
      }
    }
    finish_streams();
  }

 private:
  Transform my_transform() const {
    return {args_.rows.transform, args_.columns.transform, 1, scratch_.mine()};
  }

  // The transformed filters are laid out [vector][bin][colour].
  FourierPlanes filters_of(Index vector, Index colour = 0) const {
    return {filters_ + vector * bins_ * kFrameChannels + colour, 1, kFrameChannels};
  }

  Complex* transformed_frame(Index image) const {
    return frames_.mine() + image % frames_at_once_ * frame_planes_ * bins_;
  }

  void transform_frame(Transform& transform, Index image) const {
    const Images<const std::uint8_t>& frames = args_.frames;
    for (Index plane = 0; plane < frame_planes_; ++plane) {
      const Index first_lane = plane * kLanes, first_tile = first_lane / kFrameChannels;
      const Index tiles =
          min(ceil_div(first_lane + kLanes, kFrameChannels), tiling_.per_image()) - first_tile;
      constexpr Index kMostTiles = kLanes / kFrameChannels + 2;
      Tile in_plane[kMostTiles];
      for (Index t = 0; t < tiles; ++t) in_plane[t] = tiling_[first_tile + t];

      const FourierPlanes to{transformed_frame(image) + plane * bins_, bins_, 1};
      Norm norm;
      transform.forward(1, {0, transform.height}, to, [&](Index position, const Lines& lines) {
        std::uint8_t bytes[kLargestTransform][kMostTiles * kFrameChannels] = {};
        for (Index t = 0; t < tiles; ++t) {
          const Span rows = in_plane[t].rows, columns = in_plane[t].columns;
          const Index i = position - rows.input_position;
          if (i < 0 || i >= rows.inputs) continue;
          const std::uint8_t* from =
              start_of(frames, {image, 0, rows.first_input + i, columns.first_input, 0});
          auto* const into = bytes + columns.input_position;
          for (Index j = 0, count = columns.inputs; j < count; ++j) {
            std::memcpy(&into[j][t * kFrameChannels], from + j * kFrameChannels, kFrameChannels);
          }
        }
        for (Index j = 0; j < transform.width; ++j) {
          const IntVec pixel = load_bytes(&bytes[j][first_lane % kFrameChannels], kLanes);
          norm.add(lines(0)[j] = __builtin_convertvector(pixel, Vec));
        }
      });
      *to.at(0, energy_bin_) = {energy(norm.value(), kByteScale), Vec{}};
    }
  }

  // Part of a row of a tile, with a lane for each colour.
  void read_frame(Index image, const Tile& tile, Index row, Index first, Index length,
                  Vec* to) const {
    const Run run{image, 0, tile.rows.first_input + row, tile.columns.first_input + first, length};
    const std::uint8_t* from = start_of(args_.frames, run);
    for (Index j = 0; j < length; ++j, from += kFrameChannels) {
      to[j] = kByteScale * __builtin_convertvector(load_bytes(from, kFrameChannels), Vec);
    }
  }

  void find_colours(Index image, const Tile& tile, FourierLane (&colours)[kFrameChannels]) const {
    for (Index colour = 0; colour < kFrameChannels; ++colour) {
      const Index lane = tile.number * kFrameChannels + colour;
      const Complex* plane = transformed_frame(image) + lane / kLanes * bins_;
      colours[colour] = {reinterpret_cast<const float*>(plane) + lane % kLanes};
    }
  }

  // sum + x̂·conj(z)
  static BCONV_INLINE Complex add_product(Complex sum, FourierLane x, Index bin, Complex z) {
    return {sum.re + x.re(bin) * z.re + x.im(bin) * z.im,
            sum.im + x.im(bin) * z.re - x.re(bin) * z.im};
  }

  Vec* map_row(const Tile& tile, Index i) const {
    return maps_.mine() + (tile.rows.first_output + i) * width_ + tile.columns.first_output;
  }

  Vec bias(Index vector) const {
    return load(args_.bias + vector * kLanes, lanes_in_use(args_.y.channels, vector));
  }

  // False if the result may hold a NaN.
  bool convolve(Transform& transform, RowRepair& repair, const Tile& tile, PlaneId id) const {
    FourierLane colours[kFrameChannels];
    find_colours(id.image, tile, colours);
    const Complex* filters = filters_of(id.vector).data;
    const auto product = [&](Index bin) BCONV_INLINE_LAMBDA {
      Complex sum{};
      unroll<kFrameChannels>([&](int colour) BCONV_INLINE_LAMBDA {
        sum = add_product(sum, colours[colour], bin, filters[bin * kFrameChannels + colour]);
      });
      return sum;
    };
    Noise noise(product(energy_bin_).re, 1, area_);
    for (Index column = 0; column < transform.columns(); ++column) {
      const Index first = transform.first_bin(column), end = transform.first_bin(column + 1);
      Complex products[kLargestTransform + 2];
      for (Index bin = first; bin < end; ++bin) products[bin - first] = product(bin);
      noise.add(products, end - first);
      transform.inverse_column(0, column, products, 1);
    }
    const Vec offset = bias(id.vector), level = noise.value();
    const RowCheck check(Gate::kNone, 1, 1, &level, &offset, kOutputTolerance);
    const Sources sources{tiling_.rows.reach(tile.rows), tiling_.columns.reach(tile.columns),
                          Planes{kFrameChannels, 1},
                          [&](Index, Index row, Index first, Index length, Vec* to) {
                            read_frame(id.image, tile, row, first, length, to);
                          },
                          [&](Index, Index colour, Index) {
                            return std::pair(with_outputs_along_lanes(args_.weight), colour);
                          }};
    transform.inverse_rows(1, {0, tile.rows.outputs}, [&](Index i, const Lines& lines) {
      repair.repair<NoGate, 1>(check, sources, id.vector, i, lines);
      Vec* to = map_row(tile, i);
      const Line line = lines(0);
      for (Index j = 0, length = tile.columns.outputs; j < length; ++j) to[j] = line[j];
    });
    return check.finite;
  }

  template <bool MayHoldNan>
  void pool(PlaneId id) const {
    const Vec* map = maps_.mine();
    const auto row_at = [&](Index row) { return map + row * width_; };
    PooledPlane<MayHoldNan>(height_, width_, args_.window, id, rings_.mine())
        .forward(row_at, bias(id.vector), args_.y, args_.argmax);
  }

  const StemForward& args_;
  const Index height_, width_, vectors_, energy_bin_, bins_, area_, taps_;
  const float scale_;
  const Tiling tiling_;
  const Index frame_planes_, frames_at_once_;
  PerThread<Complex> scratch_, frames_;
  PerThread<Vec> maps_, repairs_;
  PerThread<Winner> rings_;
  Complex* filters_;
  mutable Tickets tickets_;
};

}  // namespace

void stem_forward(const StemForward& args) {
  const StemForwardPass pass(args);
  parallel(args.threads, [&] { pass.run(); });
}

}  // namespace bconv::BCONV_ISA
