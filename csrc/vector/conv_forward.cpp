// y = gate(u)·v + addend, where u = x ∗ U + bias_u and v = x ∗ V + bias_v.
//
// x is transformed once for both branches. At each frequency, [û, v̂] = x̂·conj([Û, V̂]). The
// branches keep to planes of their own, so that neither's rounding reaches the other, and meet
// in the epilogue while a row is still in L1.
#include "../filter_cache.h"
#include "entry.h"
#include "gate.h"
#include "spectral.h"

namespace bconv::BCONV_ISA {
namespace {

class ForwardPass : SpectralPass {
 public:
  explicit ForwardPass(const ConvForward& args)
      : SpectralPass(args),
        args_(args),
        first_input_plane_(phases_ > 1 ? out_.count : 0),
        input_step_(phases_ > 1 ? 1 : branches_),
        filters_(bins_, in_.rows(), out_.count),
        chunks_(args.chunk, bins_, in_, out_.count) {
    Arena::build([&](Arena& arena) {
      reserve(arena, max(first_input_plane_ + in_.count * input_step_, out_.count), in_.count);
      chunked_ ? chunks_.reserve(arena, args.block, args.threads) : filters_.reserve(arena);
    });
    // Last, so that nothing can fail between claiming an entry and filling it in.
    if (!args.reuse_filters || chunked_) return;
    const CachedFilters cached = cached_filters(args, kLanes, filters_.bytes());
    if (cached.data) filters_.place(cached.data);
    filters_ready_ = cached.ready;
  }

  void run() const {
    Transform transform = my_transform();
    RowRepair repair = my_repair();
    if (!filters_ready_ && !chunked_) transform_weights(transform);
    run_blocks(
        1, bins_, chunked_ ? chunks_.column_parts() : 0,
        [&](const WorkItem& item, Index number) {
          const Group group(inputs_, number);
          if (!group.count) return;
          const FourierPlanes inputs = slot(item).planes(first_input_plane_, input_step_);
          transform_input(transform, item.tile, group, inputs.planes(group.first * phases_));
        },
        [&](const Block& block, Index bin) { multiply(block, bin); },
        [&](const Block& block, Index part) { multiply_chunk(transform, block, part); },
        [&](const WorkItem& item, Index number) {
          const Group group(outputs_, number);
          if (!group.count) return;
          const FourierPlanes from = slot(item).planes(group.first * branches_);
          drain(transform.over(from), repair, item, group, from);
        });
  }

 private:
  void transform_weights(Transform& transform) const {
    const Index groups = groups_for(outputs_);
    for (const Index unit : MyShare(in_.rows() * groups * branches_)) {
      const Index branch = unit % branches_, row = unit / branches_ / groups;
      const Group group(outputs_, unit / branches_ % groups);
      if (in_.channel_of(row) >= inputs_) continue;
      transform_weight(transform, branch, row, group.first, group.count,
                       filters_.row(row).planes(group.first * branches_ + branch, branches_));
    }
  }

  void transform_weight(Transform& transform, Index branch, Index row, Index first_vector,
                        Index vectors, const FourierPlanes& to) const {
    transform_filters(transform, with_outputs_along_lanes(args_.weight[branch]),
                      {in_.channel_of(row), first_vector, vectors}, taps_of(in_.branch_of(row)),
                      scale_, to);
  }

  void multiply_chunk(Transform& transform, const Block& block, Index part) const {
    chunks_.apply_filters(
        block.tiles, part, [&](Index bin, Index plane) { return slots_at(block, bin, plane); },
        [&](Index row, Index plane, FourierPlanes to) {
          transform_weight(transform, plane % branches_, row, plane / branches_, 1, to);
        });
  }

  void multiply(const Block& block, Index bin) const {
    const Index tiles = block.tiles;
    const Matrix inputs = slots_at(block, bin, first_input_plane_, input_step_);
    if (bin == energy_bin_) to_energies(block, inputs, in_.count);
    if (chunked_) return chunks_.pack_bin(inputs, tiles, bin);
    Prefetcher prefetcher;
    if (bin + 1 < bins_) {
      filters_.prefetch(bin + 1, prefetcher);
      prefetch_slots(block, bin + 1, prefetcher);
      prefetcher.spread_over(prefetch_steps(tiles, out_.count));
    }
    sum_over_channels(pack_slots(inputs, tiles, in_), filters_.at(bin), out_.count,
                      slots_at(block, bin, 0), false, prefetcher);
  }

  void drain(Transform transform, RowRepair& repair, const WorkItem& item, Group group,
             FourierPlanes from) const {
    const Tile& tile = item.tile;
    const Index planes = group.count * branches_;
    Vec noises[kGroupPlanes], biases[kGroupPlanes];
    invert_columns(transform, item, planes, from, noises);
    for (Index plane = 0; plane < planes; ++plane) {
      biases[plane] = bias_of(args_, plane % branches_, group.first + plane / branches_);
    }
    const RowCheck check(args_.gate, args_.branches, group.count, noises, biases, kOutputTolerance);
    const Sources sources{
        tiling_.rows.reach(tile.rows), tiling_.columns.reach(tile.columns), Planes{inputs_, 1},
        [&](Index plane, Index row, Index first, Index length, Vec* to) {
          gather_pixels(args_.x, input_run(tile, plane, row).part(first, length), to);
        },
        [&](Index plane, Index lane, Index branch) {
          return std::pair(with_outputs_along_lanes(args_.weight[branch]), plane * kLanes + lane);
        }};
    transform.inverse_rows(planes, {0, tile.rows.outputs}, [&](Index i, const Lines& lines) {
      with_gate(args_.gate, args_.branches, [&]<class G, int Branches>() BCONV_INLINE_LAMBDA {
        repair.repair<G, Branches>(check, sources, group.first, i, lines);
      });
      for (Index v = 0; v < group.count; ++v) {
        const Run run = output_run(tile, group.first + v, i);
        write_gated(args_, run, lines(v * branches_), lines(v * branches_ + 1));
      }
    });
  }

  const ConvForward& args_;
  // Without a stride, input vector v borrows the plane of u's vector v. Either way one group's
  // planes are its own.
  const Index first_input_plane_, input_step_;
  FourierFilters filters_;
  ChunkedProducts chunks_;
  bool filters_ready_ = false;
};

}  // namespace

void conv_forward(const ConvForward& args) { run_on_threads(ForwardPass(args), args.threads); }

}  // namespace bconv::BCONV_ISA
