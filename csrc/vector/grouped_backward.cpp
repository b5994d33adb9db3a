// The gradients of a convolution with few channels in each group.
//
// Computing the branches again is faster than reading them from memory. A tile owns some outputs,
// whose terms it adds to the weights' gradients, and some inputs. It computes the branches'
// gradients wherever those inputs reach, so it writes each once, and shares nothing with others.
//
// A cell is stride × stride inputs. Each phase, or place in a cell, meets its own subset of taps.
#include "entry.h"
#include "grouped.h"
#include "pass.h"

namespace bconv::BCONV_ISA {
namespace grouped {
namespace {

using DoubleVec = double __attribute__((vector_size(8 * kLanes), aligned(4 * kLanes)));

// Sums over bands move from floats to doubles after about this many.
constexpr Index kBandsInFloats = 32;

constexpr Index floor_div(Index a, Index b) { return a / b - (a % b < 0); }

// One tile along one axis. `reach` holds the outputs that its cells meet, even those past the map.
struct Extent {
  Range owned, cells, reach, computed;
};

struct Cut {
  Cut(const Axis& axis, Index taps, Index inputs, Index outputs, bool has_cells)
      : axis(axis),
        outputs(outputs),
        cells(has_cells ? ceil_div(inputs, axis.stride) : 0),
        tiles(ceil_div(outputs, axis.step)),
        low(-floor_div((taps - 1) * axis.dilation - axis.padding, axis.stride)),
        high(ceil_div(axis.padding, axis.stride)) {
    for (Index tile = 0; tile < tiles; ++tile) {
      const Extent extent = (*this)[tile];
      most_cells = max(most_cells, extent.cells.size());
      most_reach = max(most_reach, extent.reach.size());
      most_computed = max(most_computed, extent.computed.size());
    }
  }

  Extent operator[](Index tile) const {
    const Range owned = outputs_of(axis, tile, outputs);
    Range own_cells = shifted(owned, -(low + high) / 2).within({0, cells}), reach = owned;
    if (tile == 0) own_cells.first = 0;
    if (tile == tiles - 1) own_cells.end = cells;
    if (own_cells.size())
      reach = {min(owned.first, own_cells.first + low), max(owned.end, own_cells.end + high)};
    return {owned, own_cells, reach, reach.within({0, outputs})};
  }

  const Axis axis;
  const Index outputs, cells, tiles;
  const Index low, high;  // cell c meets the outputs from c + low to c + high
  Index most_cells = 0, most_reach = 0, most_computed = 0;
};

struct Place {
  Index number = -1;
  Extent rows{}, columns{};
  Patch patch{};
};

class Backward : GroupedPass {
 public:
  explicit Backward(const GroupedBackward& args)
      : GroupedPass(args, args.grad.channels, args.grad.height, args.grad.width),
        args_(args),
        rows_(args.rows, args.weight[0].height, args.x.height, args.grad.height, args.grad_x.data),
        columns_(args.columns, args.weight[0].width, args.x.width, args.grad.width,
                 args.grad_x.data),
        phases_(args.rows.stride * args.columns.stride),
        sums_size_(planes_ * filter_size_),
        needs_weights_(args.grad_weight[0].data || args.grad_weight[1].data),
        needs_biases_(args.grad_bias[0].data || args.grad_bias[1].data) {
    Arena::build([&](Arena& arena) {
      const int threads = args.threads;
      const Index band = args.band, width = columns_.most_cells * args.columns.stride;
      reserve(arena, rows_.most_computed, columns_.most_computed);
      branches_.reserve(arena, threads, args.bundle, planes_, rows_.most_reach,
                        columns_.most_reach);
      grad_.reserve(arena, threads, 1, outputs_, band, columns_.most_computed);
      grad_x_.reserve(arena, threads, 2, inputs_, band * args.rows.stride, width);
      owned_.reserve(arena, threads, band * args.columns.step);
      cells_.reserve(arena, threads, band * columns_.most_cells);
      sums_.reserve(arena, threads, args.bundle * sums_size_);
      totals_ = arena.take<DoubleVec>(args.parts * vectors_ * sums_size_);
      phase_terms_ = arena.take<Offset>(planes_ * taps_);
      phase_lists_ = arena.take<List>(phases_);
    });
    fill_tables();
    list_phases();
  }

  void run() const {
    Place place;
    share_out([&](Index part, Range vectors, Range tiles) {
      DoubleVec* const totals = totals_ + (part * vectors_ + vectors.first) * sums_size_;
      const Index count = needs_weights_ || needs_biases_ ? vectors.size() * sums_size_ : 0;
      std::memset(totals, 0, count * sizeof(DoubleVec));
      std::memset(sums_.mine(), 0, count * sizeof(Vec));
      Index bands = 0;
      for (Index tile = tiles.first; tile < tiles.end; ++tile) {
        if (place.number != tile / images_) place = begin_place(tile / images_);
        each_band(place.patch, tile % images_, vectors,
                  [&](const Region& band, const Region& next, Index slot) {
                    look_ahead(place.patch, band, next);
                    run_band(place, band, slot);
                    if (slot == 0 && ++bands % kBandsInFloats == 0) move_sums(totals, count);
                  });
      }
      move_sums(totals, count);
    });
    if (!needs_weights_ && !needs_biases_) return;
#pragma omp barrier
#pragma omp for schedule(static) nowait
    for (Index vector = 0; vector < vectors_; ++vector) write_totals(vector);
  }

 private:
  void list_phases() const {
    const Axis &rows = args_.rows, &columns = args_.columns;
    const Index height = args_.weight[0].height, width = args_.weight[0].width;
    Offset* next = phase_terms_;
    for (Index phase = 0; phase < phases_; ++phase) {
      Offset* const first = next;
      for (Index i = 0; i < height; ++i) {
        const Index down = phase / columns.stride + rows.padding - i * rows.dilation;
        for (Index j = 0; j < width && down % rows.stride == 0; ++j) {
          const Index across = phase % columns.stride + columns.padding - j * columns.dilation;
          if (across % columns.stride) continue;
          const Index output = down / rows.stride * branches_.pitch() + across / columns.stride;
          for (Index plane = 0; plane < planes_; ++plane) {
            *next++ = offset_of(plane * branches_.stride() + output,
                                plane * filter_size_ + i * width + j);
          }
        }
      }
      phase_lists_[phase] = {first, next - first};
    }
  }

  Place begin_place(Index number) const {
    const Extent rows = rows_[number / across_], columns = columns_[number % across_];
    const Patch patch = patch_of(rows.computed, columns.computed);
    const Steps outputs{branches_.pitch(), 1};
    begin_patch(patch, outputs.row);
    clear_around(branches_.mine(), args_.bundle * planes_, rows.reach.size(),
                 shifted(rows.computed, -rows.reach.first),
                 shifted(columns.computed, -columns.reach.first));
    list_grid(owned_.mine(), args_.band, columns.owned.size(), x_steps(), outputs);
    const Index width = columns.cells.size() * args_.columns.stride;
    list_grid(cells_.mine(), args_.band, columns.cells.size(), outputs,
              {args_.rows.stride * width, args_.columns.stride});
    return {number, rows, columns, patch};
  }

  // The branches, and then their gradients.
  Planes branches_at(const Place& place, Index slot, Index row, Index column) const {
    return branches_.mine(slot).from(row - place.rows.reach.first,
                                     column - place.columns.reach.first);
  }

  void look_ahead(const Patch& patch, const Region& band, const Region& next) const {
    const Region inputs = new_inputs(patch, next);
    lookahead().clear();
    input_copier_.expect(args_.x, inputs, lookahead());
    output_copier_.expect(args_.grad, next, lookahead());
    expect_to_write(input_copier_, args_.grad_x, inputs);
    lookahead().spread(multiplications(band) *
                       (!is_plain() + needs_weights_ + bool(args_.grad_x.data)));
  }

  void run_band(const Place& place, const Region& region, Index slot) const {
    const Range band = region.rows;
    const Planes branches = branches_at(place, slot, band.first, region.columns.first);
    if (needs_weights_ || !is_plain()) read_x(place.patch, region, slot);
    if (is_plain()) {
      output_copier_.read(args_.grad, region, branches);
    } else {
      convolve(place.patch, slot, band, branches);
      apply_gate(region, branches);
    }
    add_to_sums(place, slot, band.within(place.rows.owned));

    // The cells that this band completes.
    Range cells = shifted(band, -rows_.high).within(place.rows.cells);
    if (band.first == place.rows.computed.first) cells.first = place.rows.cells.first;
    if (band.end == place.rows.computed.end) cells.end = place.rows.cells.end;
    for (Index row = cells.first; row < cells.end; row += args_.band) {
      const Range some{row, min(row + args_.band, cells.end)};
      write_grad_x(place, {region.image, region.vector, some, place.columns.cells}, slot);
    }
  }

  void apply_gate(const Region& region, Planes branches) const {
    Planes grad = grad_.mine();
    grad.pitch = region.columns.size();
    output_copier_.read(args_.grad, region, grad);
    with_gate(args_.gate, args_.branches, [&]<class G, int Branches>() BCONV_INLINE_LAMBDA {
      for (Index output = 0; output < outputs_; ++output) {
        for (Index row = 0; row < region.rows.size(); ++row) {
          Vec* const u = branches.at(output * Branches, row);
          Vec* const v = u + (Branches - 1) * branches.plane_stride;
          const Vec* const grads = grad.at(output, row);
          for (Index j = 0; j < grad.pitch; ++j) {
            const Vec g = grads[j];
            const G gate(u[j]);
            u[j] = gate.chain(Branches == 2 ? g * v[j] : g);
            if constexpr (Branches == 2) v[j] = g * gate.value;
          }
        }
      }
    });
  }

  // They are laid out as the filters are.
  void add_to_sums(const Place& place, Index slot, Range rows) const {
    if (!rows.size()) return;
    const Range columns = place.columns.owned;
    const Planes branches = branches_at(place, slot, rows.first, columns.first);
    Vec* const sums = sums_.mine() + slot * sums_size_;
    if (needs_weights_) {
      sum_products({.points = window(),
                    .terms = {owned_.mine(), rows.size() * columns.size()},
                    .source = window_at(place.patch, slot, rows.first, columns.first),
                    .factors = branches.data,
                    .results = sums,
                    .planes = planes_,
                    .factor_stride = branches.plane_stride,
                    .result_stride = filter_size_,
                    .accumulates = true},
                   lookahead());
    }
    for (Index plane = 0; plane < planes_ && needs_biases_; ++plane) {
      Vec even{}, odd{};
      for (Index row = 0; row < rows.size(); ++row) {
        const Vec* const pixels = branches.at(plane, row);
        for (Index j = 1; j < columns.size(); j += 2) even += pixels[j - 1], odd += pixels[j];
        if (columns.size() % 2) even += pixels[columns.size() - 1];
      }
      sums[(plane + 1) * filter_size_ - 1] += even + odd;
    }
  }

  void write_grad_x(const Place& place, const Region& cells, Index slot) const {
    const Index down = args_.rows.stride, across = args_.columns.stride;
    Planes grad_x = grad_x_.mine();
    grad_x.pitch = cells.columns.size() * across;
    for (Index phase = 0; phase < phases_; ++phase) {
      sum_products({.points = {cells_.mine(), cells.rows.size() * cells.columns.size()},
                    .terms = phase_lists_[phase],
                    .source = branches_at(place, slot, cells.rows.first, cells.columns.first).data,
                    .factors = filters(slot),
                    .results = grad_x.at(0, phase / across, phase % across),
                    .planes = inputs_,
                    .factor_stride = taps_,
                    .result_stride = grad_x.plane_stride},
                   lookahead());
    }
    const auto inputs = [](Range range, Index stride, Index size) {
      return Range{range.first * stride, range.end * stride}.within({0, size});
    };
    const Region region{cells.image, cells.vector, inputs(cells.rows, down, args_.x.height),
                        inputs(cells.columns, across, args_.x.width)};
    add_addend(region, grad_x, grad_x_.mine(1), input_copier_, inputs_);
    input_copier_.write(args_.grad_x, region, grad_x);
  }

  void move_sums(DoubleVec* totals, Index count) const {
    Vec* const sums = sums_.mine();
    for (Index i = 0; i < count; ++i) {
      totals[i] += __builtin_convertvector(sums[i], DoubleVec);
      sums[i] = Vec{};
    }
  }

  void write_totals(Index vector) const {
    Vec* const sums = sums_.mine();
    for (Index i = 0; i < sums_size_; ++i) {
      DoubleVec total{};
      for (Index part = 0; part < args_.parts; ++part)
        total += totals_[(part * vectors_ + vector) * sums_size_ + i];
      for (Index lane = args_.fold * args_.groups - 1; lane >= args_.groups; --lane)
        total[lane - args_.groups] += total[lane];
      sums[i] = __builtin_convertvector(total, Vec);
    }
    for (const bool biases : {false, true}) {
      each_filter(vector, sums, biases, [&](Index branch, const Region& region, Planes from) {
        const Images<float>& to = (biases ? args_.grad_bias : args_.grad_weight)[branch];
        if (to.data) filter_copier_.write(as_images(to), region, from);
      });
    }
  }

  const GroupedBackward& args_;
  const Cut rows_, columns_;
  const Index phases_, sums_size_;
  const bool needs_weights_, needs_biases_;
  PlaneBuffer branches_, grad_, grad_x_;
  PerThread<Offset> owned_, cells_;
  PerThread<Vec> sums_;
  DoubleVec* totals_ = nullptr;
  Offset* phase_terms_ = nullptr;
  List* phase_lists_ = nullptr;
};

}  // namespace
}  // namespace grouped

void grouped_backward(const GroupedBackward& args) {
  run_on_threads(grouped::Backward(args), args.threads);
}

}  // namespace bconv::BCONV_ISA
