// With g = [grad·v·gate′(u), grad·gate(u)] and W = [U, V], at each frequency
//   the input's gradient is ĝ·Ŵ,   and the filters' is Σ_tiles conj(ĝ)·x̂.
//
// g is formed as it is read, and transformed once for both. The filters' gradient is summed in
// the frequency domain and inverted at the end. Filters and their gradient are held mirrored,
// which turns both formulas into the one product of product.h. Overlapping tiles add up their
// shares of the input's gradient. A slot holds g's planes, then x's, which its gradient
// overwrites; with chunks, the gradient has planes of its own.
#include "entry.h"
#include "gate.h"
#include "spectral.h"
#include "tap_check.h"

namespace bconv::BCONV_ISA {
namespace {

class BackwardPass : SpectralPass {
 public:
  explicit BackwardPass(const ConvBackward& args)
      : SpectralPass(args),
        args_(args),
        wants_input_(args.grad_x.data),
        wants_weights_(args.grad_weight[0].data),
        result_plane_(out_.count + (chunked_ ? in_.count : 0)),
        filter_rows_(out_.count * kLanes),
        geometry_(tiling_, tiling_.images * tiling_.per_image(), area_),
        filters_(bins_, filter_rows_, in_.count),
        grad_filters_(filters_),
        chunks_(args.chunk, bins_, out_, in_.count) {
    Arena::build([&](Arena& arena) {
      reserve(arena, result_plane_ + in_.count, out_.count);
      if (chunked_) chunks_.reserve(arena, args.block, args.threads);
      if (wants_input_ && !chunked_) filters_.reserve(arena);
      if (wants_weights_ && !chunked_) grad_filters_.reserve(arena, args.teams);
      if (wants_weights_) {
        energies_ = arena.take<Vec>(filter_rows_ * in_.count);
        checks_ = arena.take<TapCheck>(filter_rows_ * in_.count);
        tap_repairs_.reserve(arena, args.threads, TapRepair::scratch_size(taps_, phases_ * area_));
      }
      bias_sums_.reserve(arena, args.teams, out_.count);
    });
    bias_sums_.clear(args.teams);
    if (!wants_weights_) return;
    g_size_ = typical_size(tiling_, out_.count, [&](const Tile& tile, Index plane, Vec* to) {
      read_plane(tile, plane, tile.rows.outputs / 2, 0, tile.columns.outputs, to);
      return tile.columns.outputs;
    });
    x_size_ =
        typical_size(tiling_, vectors_for(inputs_), [&](const Tile& tile, Index plane, Vec* to) {
          if (!tile.rows.inputs) return Index{0};
          gather_pixels(args.x, input_run(tile, plane, tile.rows.inputs / 2), to);
          return tile.columns.inputs;
        });
  }

  void run() const {
    Transform transform = my_transform();
    RowRepair repair = my_repair();
    if (wants_input_ && !chunked_) transform_weights(transform);
    run_blocks(
        wants_input_ ? tiling_.colours() : 1, bins_,
        chunked_ ? chunks_.column_parts() * (wants_input_ + wants_weights_ * chunks_.row_parts())
                 : 0,
        [&](const WorkItem& item, Index number) {
          const Group in(inputs_, number), out(outputs_, number);
          if (wants_weights_ && in.count) {
            transform_input(transform, item.tile, in,
                            slot(item).planes(out_.count + in.first * phases_));
          }
          if (out.count)
            transform_grad(transform, item.tile, out, slot(item).planes(out.first * branches_));
        },
        [&](const Block& block, Index bin) { multiply(block, bin); },
        [&](const Block& block, Index task) { multiply_chunk(transform, block, task); },
        [&](const WorkItem& item, Index number) {
          const Group in(inputs_, number);
          if (wants_input_ && in.count) {
            each_part(in, slot(item).planes(result_plane_ + in.first * phases_),
                      [&](Index first, Index vectors, FourierPlanes from) {
                        drain(transform, repair, item, first, vectors, from);
                      });
          }
        });
    if (wants_weights_ && !chunked_) recover_weights(transform);
    if (wants_weights_) repair_weights();
    if (thread_number() == thread_count() - 1) bias_sums_.write(args_);
  }

 private:
  // Calls visit(row, first plane, vectors) for each group and phase of each row of the filters'
  // matrices, which have a row for each lane of each of g's planes.
  template <class Visit>
  void each_filter(Visit&& visit) const {
    const Index groups = groups_for(inputs_);
    for (const Index unit : MyShare(filter_rows_ * groups)) {
      const Index row = unit / groups;
      const Group group(inputs_, unit % groups);
      for (Index phase = 0; phase < phases_ && out_.channel_of(row) < outputs_; ++phase) {
        visit(row, group.first * phases_ + phase, group.count);
      }
    }
  }

  void transform_weight(Transform& transform, Index row, Index plane, Index vectors,
                        const FourierPlanes& to) const {
    transform_filters(transform, args_.weight[out_.branch_of(row)],
                      {out_.channel_of(row), plane / phases_, vectors},
                      taps_of(plane % phases_).mirrored(), scale_, to);
  }

  void transform_weights(Transform& transform) const {
    each_filter([&](Index row, Index plane, Index vectors) {
      transform_weight(transform, row, plane, vectors, filters_.row(row).planes(plane, phases_));
    });
  }

  void recover_weights(Transform& transform) const {
    if (args_.teams > 1) {
      for (const Index bin : MyShare(bins_)) {
        Complex* total = grad_filters_.at(bin).data;
        for (Index team = 1; team < args_.teams; ++team) {
          const Complex* share = grad_filters_.copy(team).at(bin).data;
          for (Index i = 0; i < grad_filters_.size(); ++i) total[i] = total[i] + share[i];
        }
      }
      barrier();
    }
    each_filter([&](Index row, Index plane, Index vectors) {
      recover(transform, row, plane, vectors, grad_filters_.row(row).planes(plane, phases_), false);
    });
    finish_streams();
    barrier();
  }

  void recover(Transform& transform, Index row, Index plane, Index vectors,
               const FourierPlanes& from, bool accumulate) const {
    TapCheck checks[kGroupVectors];
    recover_filters(
        transform, args_.grad_weight[out_.branch_of(row)],
        {out_.channel_of(row), plane / phases_, vectors}, taps_of(plane % phases_).mirrored(),
        scale_, from, accumulate,
        [&](Index v, Index i, Index j, Vec tap) { return checks[v].add(geometry_, i, j, tap); });
    for (Index v = 0; v < vectors; ++v) {
      const Index filter = (plane + v * phases_) * filter_rows_ + row;
      energies_[filter] = from.at(v, energy_bin_)->re + (accumulate ? energies_[filter] : Vec{});
      checks_[filter] = checks[v];
    }
  }

  void repair_weights() const {
    const Index vectors = vectors_for(inputs_);
    for (Index unit = thread_number(); unit < out_.count * vectors; unit += thread_count()) {
      const Index plane = unit / vectors, vector = unit % vectors;
      TapRepair repair(geometry_, args_.grad_weight[plane % branches_], plane / branches_, vector,
                       phases_ * area_, tap_repairs_.mine());
      for (int lane = 0; lane < lanes_in_use(outputs_, plane / branches_); ++lane) {
        TapCheck check;
        Vec energies{};
        for (Index phase = 0; phase < phases_; ++phase) {
          const Index filter = (vector * phases_ + phase) * filter_rows_ + plane * kLanes + lane;
          check.merge(checks_[filter]);
          energies += energies_[filter];
        }
        const Vec terms = root_of(energies) * g_size_ * x_size_;
        if (check.is_suspect(geometry_, terms)) repair.add(lane, terms);
      }
      repair.run(
          tiling_, 0, tiling_.images * tiling_.per_image(),
          [&](const Tile& tile, Index row, Vec* to) {
            read_plane(tile, plane, row, 0, tile.columns.outputs, to);
          },
          [&](const Tile& tile, Index row, Vec* to) {
            gather_pixels(args_.x, input_run(tile, vector, row), to);
          });
    }
  }

  // Part of a row of one of g's planes.
  void read_plane(const Tile& tile, Index plane, Index row, Index first, Index length,
                  Vec* to) const {
    Vec unused;
    const Line wanted{to, 1}, other{&unused, 0};
    const bool second = plane % branches_;
    read_gated(args_, output_run(tile, plane / branches_, row).part(first, length),
               second ? other : wanted, second ? wanted : other, [](int, Vec) {});
  }

  void transform_grad(Transform& transform, const Tile& tile, Group group, FourierPlanes to) const {
    const Placement rows{0, tile.rows.outputs};
    Norm norms[kGroupVectors][2];
    transform.over(to).forward(group.count * branches_, rows, to, [&](Index i, const Lines& lines) {
      for (Index v = 0; v < group.count; ++v) {
        Norm pair[2] = {norms[v][0], norms[v][1]};
        read_gated(args_, output_run(tile, group.first + v, i), lines(v * branches_),
                   lines(v * branches_ + 1), [&](int branch, Vec g) { pair[branch].add(g); });
        norms[v][0] = pair[0];
        norms[v][1] = pair[1];
      }
    });
    for (Index plane = 0; plane < group.count * branches_; ++plane) {
      *to.at(plane, energy_bin_) = {norms[plane / branches_][plane % branches_].value(), Vec{}};
    }
  }

  // x takes on g's unit, so that their products add up over the tiles.
  void both_to_energies(const Block& block, Matrix g, Matrix x) const {
    to_energies(block, g, out_.count);
    for (Index tile = 0; tile < block.tiles && wants_weights_; ++tile) {
      for (Index plane = 0; plane < in_.count; ++plane) {
        Vec& norm = x.at(tile, plane)->re;
        norm = energy(norm, float(double(unit(block, tile)) / g_size_ / x_size_));
      }
    }
  }

  void multiply(const Block& block, Index bin) const {
    const Index tiles = block.tiles;
    const FourierFilters sums = grad_filters_.copy(block.team);
    const Matrix g = slots_at(block, bin, 0), x = slots_at(block, bin, out_.count);
    if (bin == energy_bin_) both_to_energies(block, g, x);
    if (bin == 0 && args_.grad_bias[0]) add_to_biases(block, g);
    if (chunked_) return chunks_.pack_bin(g, tiles, bin);

    Prefetcher prefetcher;
    if (bin + 1 < bins_) {
      if (wants_input_) filters_.prefetch(bin + 1, prefetcher);
      if (wants_weights_) sums.prefetch(bin + 1, prefetcher);
      prefetch_slots(block, bin + 1, prefetcher);
      prefetcher.spread_over(prefetch_steps(filter_rows_ + tiles, in_.count));
    }
    const PackedTiles packed = pack_slots(g, tiles, out_);
    if (wants_weights_) {
      sum_over_tiles(packed, x, in_.count, sums.at(bin), block.round > 0, prefetcher);
    }
    if (wants_input_) {
      sum_over_channels(packed, filters_.at(bin), in_.count, x, false, prefetcher);
    }
  }

  // The long tasks, those of the input's gradient, come first.
  void multiply_chunk(Transform& transform, const Block& block, Index task) const {
    const auto planes_from = [&](Index first) {
      return [&, first](Index bin, Index plane) { return slots_at(block, bin, first + plane); };
    };
    const auto transform_one = [&](Index row, Index plane, FourierPlanes to) {
      transform_weight(transform, row, plane, 1, to);
    };
    const auto recover_one = [&](Index row, Index plane, FourierPlanes from) {
      recover(transform, row, plane, 1, from, block.round > 0);
    };
    const Index parts = chunks_.column_parts(), row_part = task / parts - wants_input_;
    if (row_part < 0) {
      chunks_.apply_filters(block.tiles, task, planes_from(result_plane_), transform_one);
    } else {
      chunks_.correlate(block.tiles, row_part, task % parts, planes_from(out_.count), recover_one);
    }
  }

  // Bin 0 is the sum over the tile.
  void add_to_biases(const Block& block, Matrix g) const {
    for (Index tile = 0; tile < block.tiles; ++tile) {
      for (Index plane = 0; plane < out_.count; ++plane)
        bias_sums_.add(block.team, plane, g.at(tile, plane)->re);
    }
  }

  // Where tiles overlap, each one's share is checked on its own.
  void drain(Transform& whole, RowRepair& repair, const WorkItem& item, Index first_vector,
             Index vectors, FourierPlanes planes) const {
    const Tile& tile = item.tile;
    const Index across = args_.columns.stride;
    const Sources sources{
        tiling_.rows.reach(tile.rows, true), tiling_.columns.reach(tile.columns, true), out_,
        [&](Index plane, Index row, Index first, Index length, Vec* to) {
          read_plane(tile, plane, row, first, length, to);
        },
        [&](Index plane, Index lane, Index) {
          return std::pair(args_.weight[plane % branches_], out_.channel_of(plane * kLanes + lane));
        }};
    for (Index row_phase = 0; row_phase < args_.rows.stride; ++row_phase) {
      const Phase rows = phase_of(tile.rows, args_.rows, row_phase);
      const FourierPlanes from = planes.planes(row_phase * across);
      Transform transform = whole.over(from);
      Vec noises[max(kGroupVectors, kLargestSpectralStride)];
      const Vec no_biases[kGroupVectors] = {};
      invert_columns(transform, item, vectors * across, from, noises);
      for (Index phase = 1; phase < across; ++phase)
        noises[0] = max_magnitude(noises[0], noises[phase]);
      const RowCheck check(Gate::kNone, 1, vectors, noises, no_biases, kGradientTolerance);
      transform.inverse_rows(vectors * across, rows.placed, [&](Index i, const Lines& phases) {
        Complex joined[kLargestTransform];
        const Lines lines =
            (across > 1 ? join(phases, across, joined) : phases).from(tile.columns.input_position);
        repair.repair<NoGate, 1>(check, sources, first_vector, rows.sample(i), lines);
        for (Index v = 0; v < vectors; ++v) {
          const Line line = lines(v);
          write_sum(args_.grad_x, args_.addend, input_run(tile, first_vector + v, rows.sample(i)),
                    [=](Index j) { return line[j]; });
        }
      });
    }
  }

  const ConvBackward& args_;
  const bool wants_input_, wants_weights_;
  const Index result_plane_, filter_rows_;
  const TapGeometry geometry_;
  FourierFilters filters_, grad_filters_;
  ChunkedProducts chunks_;
  BiasSums bias_sums_;
  float g_size_ = 1, x_size_ = 1;
  // For each plane of inputs and each row of the filters' matrices.
  Vec* energies_ = nullptr;
  TapCheck* checks_ = nullptr;
  PerThread<Vec> tap_repairs_;
};

}  // namespace

void conv_backward(const ConvBackward& args) { run_on_threads(BackwardPass(args), args.threads); }

}  // namespace bconv::BCONV_ISA
