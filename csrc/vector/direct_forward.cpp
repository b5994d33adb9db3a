// y = gate(u)·v + addend, with [u, v][pixel] = Σ_term x[pixel + term]·[U, V][term].
//
// A strip holds both branches of its channels, so they meet in the gate without leaving the cache.
#include "direct.h"
#include "entry.h"

namespace bconv::BCONV_ISA {
namespace {

class DirectForwardPass : DirectPass {
 public:
  explicit DirectForwardPass(const ConvForward& args)
      : DirectPass(args, ceil_div(args.x.channels, args.factors == Factors::kFloats ? 1 : 2)),
        args_(args),
        depth_(x_.channels() * taps_) {
    Arena::build([&](Arena& arena) {
      reserve(arena);
      sums_.reserve(arena, args.threads, strip_size_);
      pieces_.reserve(arena, args.threads, kTermsAtOnce * kStripVectors);
    });
    fill_tables();
  }

  void run() const {
    run_blocks(
        1, members_, 0,
        [&](const WorkItem& item, Index group) { x_.fill(args_.x, item, group, paired_); },
        [&](const Block& block, Index member) {
          const Offsets pixels = list_pixels(block, x_);
          const Share strips(strips_, member, members_);
          for (Index strip = strips.first; strip < strips.end; ++strip) {
            multiply(block, pixels, strip);
            write(block, strip);
          }
        },
        [](const Block&, Index) {}, [](const WorkItem&, Index) {});
  }

 private:
  void multiply(const Block& block, Offsets pixels, Index strip) const {
    const Columns columns = strip_columns(strip);
    Vec* const piece = pieces_.mine();
    const Index pieces = ceil_div(depth_, kTermsAtOnce);
    const Index size = round_up(ceil_div(depth_, pieces), kLanes);
    for (Index first = 0; first < depth_; first += size) {
      const Index count = min(size, depth_ - first);
      with_factors(args_.weight[0].bfloat16, paired_, [&]<class Element, bool Paired>() {
        for (Index j = 0; j < columns.count; ++j)
          pack<Element, Paired>(strip * kStripVectors + j, first, count,
                                {piece + j, kStripVectors});
      });
      add_products(args_.factors, x_.of(block), floats(piece), floats(sums_.mine()), pixels,
                   patch(first, count), columns, first > 0);
    }
  }

  // Transposes terms [first, first + count) of a plane's filters. Idle lanes repeat the last one.
  template <class Element, bool Paired>
  void pack(Index plane, Index first, Index count, const Line to) const {
    const Element* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto [branch, output] = filter_of(plane, lane);
      rows[lane] = reinterpret_cast<const Element*>(args_.weight[branch].data) +
                   min(output, outputs_ - 1) * terms_;
    }
    const Index depth = depth_, terms = terms_;
    for (Index k = 0; k < count; k += kLanes) {
      const int own = int(min(kLanes, count - k));
      const int partners = int(max(0, min(own, terms - depth - first - k)));
      Vec square[kLanes];
      unroll<kLanes>([&](int lane) BCONV_INLINE_LAMBDA {
        const Element* const from = rows[lane] + first + k;
        prefetch(from + kTermsAtOnce);
        if (Paired) prefetch(from + depth + kTermsAtOnce);
        square[lane] = load_factors<Paired>(from, own, depth, partners);
      });
      transpose(square);
      unroll<kLanes>([&](int j) BCONV_INLINE_LAMBDA { to[k + j] = square[j]; });
    }
  }

  void write(const Block& block, Index strip) const {
    const Index first = strip * kStripVectors, end = min(first + kStripVectors, out_.count);
    for (Index number = 0; number < block.tiles; ++number) {
      const Tile tile = tiling_[block.first + number];
      for (Index i = 0; i < tile.rows.outputs; ++i) {
        Vec* row = sums_.mine() + strip_row(number, i);
        for (Index plane = first, vector = first / branches_; plane < end;
             plane += branches_, row += branches_, ++vector) {
          const Line u{row, kStripVectors}, v{row + 1, kStripVectors};
          if (is_shared(plane)) {
            for (Index j = 0; j < tile.columns.outputs; ++j) v[j] = upper_half(u[j]);
          }
          write_gated(args_, output_run(tile, vector, i), u, v);
        }
      }
    }
  }

  const ConvForward& args_;
  const Index depth_;  // terms, or pairs of them
  PerThread<Vec> sums_, pieces_;
};

}  // namespace

void direct_forward(const ConvForward& args) {
  run_on_threads(DirectForwardPass(args), args.threads);
}

}  // namespace bconv::BCONV_ISA
