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
    depth_ = paired_ ? pair_terms() : terms_;
  }

  void run() const {
    run_blocks(
        1, members_, 0,
        [&](const WorkItem& item, Index number) {
          const Group group(inputs_, number);
          fill_input(item, group);
          if (paired_) pair_planes(item, group);
        },
        [&](const Block& block, Index member) {
          const Offsets pixels = list_pixels(block);
          const Share strips(strips_, member, members_);
          for (Index strip = strips.first; strip < strips.end; ++strip) {
            multiply(block, pixels, strip);
            write(block, strip);
          }
        },
        [](const Block&, Index) {}, [](const WorkItem&, Index) {});
  }

 private:
  void pair_planes(const WorkItem& item, Group group) const {
    for (Index v = 0; v < group.count; v += 2) {
      Vec* const plane = x_slots(item.block) + (group.first + v) * plane_size_;
      for (Index i = slot_row(item.slot, 0); i < slot_row(item.slot + 1, 0); ++i) {
        plane[i] = pair_of(plane[i], v + 1 < group.count ? plane[i + plane_size_] : Vec{});
      }
    }
  }

  void multiply(const Block& block, Offsets pixels, Index strip) const {
    const Columns columns = strip_columns(strip);
    Vec* const piece = pieces_.mine();
    const Index pieces = ceil_div(depth_, kTermsAtOnce);
    const Index size = round_up(ceil_div(depth_, pieces), kLanes);
    for (Index first = 0; first < depth_; first += size) {
      const Index count = min(size, depth_ - first);
      for (Index j = 0; j < columns.count; ++j) {
        pack(strip * kStripVectors + j, first, count, {piece + j, kStripVectors});
      }
      add_products(args_.factors, floats(x_slots(block)), floats(piece), floats(sums_.mine()),
                   pixels, patch(first, count), columns, first > 0);
    }
  }

  void pack(Index plane, Index first, Index count, Line to) const {
    const auto read = [&](Index term, Index length, auto&& use) {
      read_pixels(as_matrix(args_.weight[plane % branches_]),
                  {0, plane / branches_, 0, term, length}, use);
    };
    if (!paired_) return read(first, count, [=](Index k, Vec value) { to[k] = value; });
    const Index per_plane = kLanes * taps_;
    for (Index done = 0, length; done < count; done += length) {
      const Index within = (first + done) % per_plane, term = 2 * (first + done) - within;
      length = min(per_plane - within, count - done);
      read(term, length, [=](Index k, Vec value) { to[done + k] = pair_of(value, Vec{}); });
      read(term + per_plane, min(length, terms_ - term - per_plane),
           [=](Index k, Vec value) { to[done + k] = pair_of(first_of(to[done + k]), value); });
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
  Index depth_;  // terms, or pairs of them
  PerThread<Vec> sums_, pieces_;
};

}  // namespace

void direct_forward(const ConvForward& args) {
  run_on_threads(DirectForwardPass(args), args.threads);
}

}  // namespace bconv::BCONV_ISA
