// y = gate(u)·v + addend, with [u, v][pixel] = Σ_term x[pixel + term]·[U, V][term].
//
// A strip holds both branches of its channels, so they meet in the gate without leaving the cache.
#include "direct.h"
#include "entry.h"

namespace bconv::BCONV_ISA {
namespace {

class DirectForwardPass : DirectPass {
 public:
  explicit DirectForwardPass(const ConvForward& args) : DirectPass(args), args_(args) {
    Arena::build([&](Arena& arena) {
      reserve(arena);
      sums_.reserve(arena, args.threads, strip_size_);
      pieces_.reserve(arena, args.threads, kTermsAtOnce * kStripVectors);
    });
    fill_tables();
  }

  void run() const {
    run_blocks(
        1, members_,
        [&](const Seat& seat, Index group) { fill_input(seat, Group(inputs_, group)); },
        [&](const Block& block, Index member) {
          const Offsets pixels = list_pixels(block);
          const Share strips(strips_, member, members_);
          for (Index strip = strips.first; strip < strips.end; ++strip) {
            multiply(block, pixels, strip);
            write(block, strip);
          }
        },
        [](const Block&) {}, [](const Seat&, Index) {});
  }

 private:
  void multiply(const Block& block, Offsets pixels, Index strip) const {
    const Columns columns = strip_columns(strip);
    Vec* const piece = pieces_.mine();
    for (Index first = 0; first < terms_; first += kTermsAtOnce) {
      const Index count = min(kTermsAtOnce, terms_ - first);
      for (Index j = 0; j < columns.count; ++j) {
        const Index plane = strip * kStripVectors + j;
        const Line line{piece + j, kStripVectors};
        read_pixels(as_matrix(args_.weight[plane % branches_]),
                    {0, plane / branches_, 0, first, count},
                    [=](Index k, Vec value) { line[k] = value; });
      }
      add_products(floats(x_slots(block)), floats(piece), floats(sums_.mine()), pixels,
                   patch(first, count), columns, first > 0);
    }
  }

  void write(const Block& block, Index strip) const {
    const Index planes = strip_columns(strip).count, first = strip * kStripVectors / branches_;
    for (Index number = 0; number < block.tiles; ++number) {
      const Tile tile = tiling_[block.first + number];
      for (Index i = 0; i < tile.rows.outputs; ++i) {
        Vec* row = sums_.mine() + strip_row(number, i);
        for (Index j = 0, vector = first; j < planes; j += branches_, ++vector) {
          write_gated(args_, output_run(tile, vector, i), {row + j, kStripVectors},
                      {row + j + 1, kStripVectors});
        }
      }
    }
  }

  const ConvForward& args_;
  PerThread<Vec> sums_, pieces_;
};

}  // namespace

void direct_forward(const ConvForward& args) {
  run_on_threads(DirectForwardPass(args), args.threads);
}

}  // namespace bconv::BCONV_ISA
