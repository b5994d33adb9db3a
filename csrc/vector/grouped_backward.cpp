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

// The weights' gradients are summed over strips of about this many vectors. They move from floats
// to doubles after this many strips.
constexpr Index kStripVectors = 128, kStripsInFloats = 32;

constexpr Index floor_div(Index a, Index b) { return a / b - (a % b < 0); }

// One tile along one axis. `reach` holds the outputs that its cells meet, even those past the map.
struct Extent {
  Range owned, cells, reach, computed;
};

// One axis of the backward pass, cut into tiles.
struct CellAxis {
  CellAxis(const Axis& axis, Index taps, Index inputs, Index outputs, bool has_cells)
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

// The taps that a phase meets along one axis, from the last to the first; and the output that the
// last one leads to, counted from the cell.
struct Phase {
  Index last_tap, taps, output;
};

Phase phase_of(const Axis& axis, Index taps, Index number) {
  for (Index tap = taps - 1; tap >= 0; --tap) {
    const Index distance = number + axis.padding - tap * axis.dilation;
    if (distance % axis.stride == 0)
      return {tap, tap / Spacing(axis).taps + 1, distance / axis.stride};
  }
  return {};
}

struct ColumnPhase {
  const Offset* terms;
  Index count;
};

struct Place {
  Index number = -1;
  Extent rows{}, columns{};
};

class Backward : GroupedPass {
 public:
  explicit Backward(const GroupedBackward& args)
      : GroupedPass(args, args.grad.channels, args.grad.height, args.grad.width),
        args_(args),
        rows_(args.rows, args.weight[0].height, args.x.height, args.grad.height, args.grad_x.data),
        columns_(args.columns, args.weight[0].width, args.x.width, args.grad.width,
                 args.grad_x.data),
        sums_size_(planes_ * filter_size_),
        totals_size_(vectors_for(args.groups) * sums_size_),
        needs_weights_(args.grad_weight[0].data || args.grad_weight[1].data),
        needs_biases_(args.grad_bias[0].data || args.grad_bias[1].data),
        is_direct_(args.grad_x.data && args.rows.stride * args.columns.stride == 1 &&
                   takes_sums(args.grad_x, inputs_)) {
    const int threads = args.threads;
    const Index cells = vectors_in(columns_.most_cells);
    build(args, [&](Arena& arena) {
      reserve(arena, rows_.most_computed, columns_.most_computed);
      branches_.reserve(arena, threads, together_ * planes_, rows_.most_reach,
                        pitch_for(columns_.most_reach + (kLanes - 1) * by_columns_), unit_);
      if (!is_plain()) {
        grad_.reserve(arena, threads, together_ * outputs_, rows_.most_computed,
                      vectors_in(columns_.most_computed) * kLanes, unit_);
      }
      for (PlaneBuffer* buffer : {&grad_x_, &addend_}) {
        buffer->reserve(
            arena, threads, buffer == &grad_x_ || args.addend.data ? together_ * inputs_ : 0,
            rows_.most_cells * args.rows.stride, cells * args.columns.stride * kLanes, unit_);
      }
      sums_.reserve(arena, threads, (args.bundle + 1) * sums_size_);
      totals_ = arena.take<double>(args.parts * totals_size_);
      cells_ = arena.take<Offset>(cells);
      row_phases_ = arena.take<Phase>(args.rows.stride);
      column_phases_ = arena.take<ColumnPhase>(args.columns.stride);
      phase_terms_ = arena.take<Offset>(planes_ * args.weight[0].width);
    });
    fill_tables();
    list_phases();
    const Index step = is_direct_ ? vector_step(args.grad_x) : args.columns.stride * kLanes;
    for (Index i = 0; i < cells; ++i) cells_[i] = {i * kLanes, i * step};
    if (needs_sums() && args.span < kLanes)
      std::memset(totals_, 0, args.parts * totals_size_ * sizeof(double));
  }

  void run() const {
    Place place;
    Index strips = 0;
    bool is_fresh = true;  // the totals of this run of tiles
    if (needs_sums()) std::memset(sums_.mine(), 0, args_.bundle * sums_size_ * sizeof(float));
    const auto flush = [&](Index part, Range slots) {
      if (needs_sums()) move_sums(part, slots, is_fresh);
      strips = 0, is_fresh = false;
    };
    const auto run_tile = [&](Index part, const WorkUnit& work, const WorkUnit& next) {
      if (place.number != work.place) begin(place = place_of(work.place));
      Box box{work.image, {}, place.rows.computed, place.columns.computed};
      look_ahead(next.place == place.number ? place : place_of(next.place), next,
                 multiplications(box, work.slots));
      if (strips >= kStripsInFloats) flush(part, work.slots);
      strips += ceil_div(box.rows.size() * vectors_in(box.columns.size()), kStripVectors);
      each_copy(work.slots, [&](Range slots, Index before) {
        box.groups = groups_of(slots);
        run_slots(place, box, slots.size(), before);
      });
    };
    share_out(run_tile, [&](Index part, Range slots) {
      flush(part, slots);
      is_fresh = true;
    });
    if (!needs_sums()) return;
    barrier();
    for (const Index vector : MyShare(vectors_for(args_.groups))) write_totals(vector);
  }

 private:
  bool needs_sums() const { return needs_weights_ || needs_biases_; }

  void list_phases() const {
    for (Index i = 0; i < args_.rows.stride; ++i)
      row_phases_[i] = phase_of(args_.rows, args_.weight[0].height, i);
    const Spacing spacing(args_.columns);
    Offset* next = phase_terms_;
    for (Index i = 0; i < args_.columns.stride; ++i) {
      const Phase phase = phase_of(args_.columns, args_.weight[0].width, i);
      column_phases_[i] = {next, planes_ * phase.taps};
      for (Index plane = 0; plane < planes_; ++plane) {
        for (Index j = 0; j < phase.taps; ++j) {
          *next++ = {plane * branches_.stride() + (phase.output + j * spacing.outputs) * unit_,
                     plane * filter_size_ + (phase.last_tap - j * spacing.taps) * kLanes};
        }
      }
    }
  }

  Place place_of(Index number) const {
    return {number, rows_[number / across_], columns_[number % across_]};
  }

  // Of the branches' planes. The first that is computed starts a vector.
  Index first_column(const Place& place) const {
    const Index before = place.columns.computed.first - place.columns.reach.first;
    return place.columns.computed.first - (by_columns_ ? round_up(before, kLanes) : before);
  }

  void begin(const Place& place) const {
    clear_padding(place.rows.computed, place.columns.computed);
    clear_around(branches_.mine(), together_ * planes_, place.rows.reach.size(),
                 shifted(place.rows.computed, -place.rows.reach.first),
                 shifted(place.columns.computed, -first_column(place)));
  }

  // The branches, and then their gradients.
  Planes branches_at(const Place& place, Index slot, Index row, Index column) const {
    return branches_.mine().from(slot * planes_, row - place.rows.reach.first,
                                 column - first_column(place));
  }

  Box owned_inputs(const Place& place, const Box& box) const {
    const auto inputs = [](Range cells, Index stride, Index size) {
      return Range{cells.first * stride, cells.end * stride}.within({0, size});
    };
    return {box.image, box.groups, inputs(place.rows.cells, args_.rows.stride, args_.x.height),
            inputs(place.columns.cells, args_.columns.stride, args_.x.width)};
  }

  void look_ahead(const Place& place, const WorkUnit& next, Index work) const {
    const Box box{next.image, groups_of(next.slots), place.rows.computed, place.columns.computed};
    lookahead().clear();
    if (needs_weights_ || !is_plain()) prefetch_later(args_.x, inputs_, inputs_for(box));
    prefetch_later(args_.grad, outputs_, box);
    prefetch_later(args_.grad_x, inputs_, owned_inputs(place, box));
    lookahead().spread(work * (!is_plain() + needs_weights_ + bool(args_.grad_x.data)));
  }

  void run_slots(const Place& place, const Box& box, Index slots, Index before) const {
    const auto branches = [&](Index slot) {
      return branches_at(place, slot, box.rows.first, box.columns.first);
    };
    const Planes x = needs_weights_ || !is_plain() ? read_x(box) : Planes{};
    const Planes grad =
        is_plain() ? branches(0) : grad_.mine(vectors_in(box.columns.size()) * kLanes);
    read(args_.grad, outputs_, box, grad);
    const Index cells = vectors_in(place.columns.cells.size());
    const Box inputs = owned_inputs(place, box);
    const Planes grad_x = is_direct_ ? in_place(args_.grad_x, inputs_, inputs)
                                     : grad_x_.mine(cells * args_.columns.stride * kLanes);
    for (Index slot = 0; slot < slots; ++slot) {
      if (!is_plain()) {
        convolve(box, x.at(slot * inputs_), filters(before + slot), branches(slot));
        apply_gate(box, grad.from(slot * outputs_), branches(slot));
      }
      float* const sums = sums_.mine() + (before + slot) * sums_size_;
      if (needs_weights_) sum_weights(place, slot, x.from(slot * inputs_), sums);
      if (needs_biases_) sum_biases(place, slot, sums);
      if (cells) sum_inputs(place, slot, filters(before + slot), grad_x.from(slot * inputs_));
    }
    if (!cells || is_direct_) return;
    if (splits_)
      merge_columns(grad_x, slots * inputs_, place.rows.cells.size() * args_.rows.stride);
    write_sum(args_.grad_x, inputs_, inputs, grad_x, addend_);
  }

  // The lanes of a row's last vector that hold columns.
  IntVec last_lanes(Range columns) const {
    return lane_numbers() <= int((columns.size() * unit_ - 1) % kLanes);
  }

  void apply_gate(const Box& box, const Planes grad, const Planes branches) const {
    const IntVec real = last_lanes(box.columns);
    const Index last = grad.pitch - kLanes, rows = box.rows.size();
    const bool is_ragged = box.columns.size() * unit_ % kLanes;
    with_gate(args_.gate, args_.branches, [&]<class G, int Branches>() BCONV_INLINE_LAMBDA {
      for (Index output = 0; output < outputs_; ++output) {
        for (Index row = 0; row < rows; ++row) {
          float* const u = branches.at(output * Branches, row);
          float* const v = u + (Branches - 1) * branches.stride;
          const float* const grads = grad.at(output, row);
          for (Index j = 0; j <= last; j += kLanes) {
            const Vec g = load(grads + j);
            const G gate(load(u + j));
            store(u + j, gate.chain(Branches == 2 ? g * load(v + j) : g));
            if constexpr (Branches == 2) store(v + j, g * gate.value);
          }
          if (!is_ragged) continue;
          store(u + last, real ? load(u + last) : Vec{});
          if constexpr (Branches == 2) store(v + last, real ? load(v + last) : Vec{});
        }
      }
    });
  }

  // The sums are laid out as the filters are.
  void sum_weights(const Place& place, Index slot, const Planes& x, float* sums) const {
    const Range rows = place.rows.owned, columns = place.columns.owned;
    const Planes branches = branches_at(place, slot, rows.first, columns.first);
    const float* const source =
        x.at(0, (rows.first - place.rows.computed.first) * args_.rows.stride,
             (columns.first - place.columns.computed.first) * (splits_ ? 1 : args_.columns.stride));
    const auto add = [&](Range strip, Range vectors, float* results, bool accumulates) {
      Grid terms = output_grid(strip.size(), vectors.size(), branches.pitch);
      terms.columns += vectors.first;
      sum_products({.points = window(),
                    .terms = terms,
                    .source = source + strip.first * terms.down.source,
                    .factors = branches.at(0, strip.first),
                    .results = results,
                    .planes = planes_,
                    .factor_stride = branches.stride,
                    .result_stride = filter_size_,
                    .accumulates = accumulates},
                   lookahead());
    };
    const Index whole = columns.size() * unit_ / kLanes, run = 4 * spacing_.outputs;
    const Index strip = run * max(1, kStripVectors / max(1, run * whole));
    for (Index row = 0; row < rows.size() && whole; row += strip)
      add({row, min(row + strip, rows.size())}, {0, whole}, sums, true);
    if (whole == vectors_in(columns.size())) return;

    // Lanes past the last column may hold anything, so they are summed apart and dropped.
    float* const apart = sums_.mine() + args_.bundle * sums_size_;
    const IntVec real = last_lanes(columns);
    add({0, rows.size()}, {whole, whole + 1}, apart, false);
    for (Index first = 0; first < sums_size_; first += filter_size_) {
      for (Index i = first; i < first + filter_size_ - kLanes; i += kLanes)
        store(sums + i, load(sums + i) + (real ? load(apart + i) : Vec{}));
    }
  }

  void sum_biases(const Place& place, Index slot, float* sums) const {
    const Range rows = place.rows.owned, columns = place.columns.owned;
    const Planes branches = branches_at(place, slot, rows.first, columns.first);
    const Index last = (vectors_in(columns.size()) - 1) * kLanes;
    const IntVec real = last_lanes(columns);
    for (Index plane = 0; plane < planes_; ++plane) {
      Vec total{};
      for (Index row = 0; row < rows.size(); ++row) {
        const float* const values = branches.at(plane, row);
        Vec sum = real ? load(values + last) : Vec{}, other{};
        Index j = 0;
        for (; j + kLanes < last; j += 2 * kLanes)
          sum += load(values + j), other += load(values + j + kLanes);
        if (j < last) other += load(values + j);
        total += sum + other;
      }
      float* const bias = sums + (plane + 1) * filter_size_ - kLanes;
      store(bias, load(bias) + total);
    }
  }

  void sum_inputs(const Place& place, Index slot, const float* filters, const Planes& to) const {
    const Range rows = place.rows.cells, columns = place.columns.cells;
    const Planes branches = branches_at(place, slot, rows.first, columns.first);
    const Index tap_row = args_.weight[0].width * kLanes;
    const Grid cells{cells_, vectors_in(columns.size()), rows.size(),
                     Offset{branches.pitch, args_.rows.stride * to.pitch}, spacing_.outputs};
    const Offset down{spacing_.outputs * branches.pitch, -spacing_.taps * tap_row};
    for (Index i = 0; i < args_.rows.stride; ++i) {
      const Phase& phase = row_phases_[i];
      for (Index j = 0; j < args_.columns.stride; ++j) {
        sum_products(
            {.points = cells,
             .terms = {column_phases_[j].terms, column_phases_[j].count, phase.taps, down, 1},
             .source = branches.at(0, phase.output),
             .factors = filters + phase.last_tap * tap_row,
             .results = to.at(0, i) + j * kLanes,
             .planes = inputs_,
             .factor_stride = taps_ * kLanes,
             .result_stride = to.stride},
            lookahead());
      }
    }
  }

  // In the totals a lane is always a group.
  void move_sums(Index part, Range slots, bool is_fresh) const {
    float* sums = sums_.mine();
    const int span = int(args_.span);
    for (Index slot = slots.first; slot < slots.end; ++slot, sums += sums_size_) {
      const Index group = slot * span;
      double* const totals = totals_ + part * totals_size_ + group / kLanes * sums_size_;
      for (Index i = 0; i < sums_size_; i += kLanes) {
        const Vec sum = summed(load(sums + i), span);
        store(sums + i, Vec{});
        if (span < kLanes) {
          for (int lane = 0; lane < span; ++lane) totals[i + group % kLanes + lane] += sum[lane];
          continue;
        }
        DoubleVec& total = *reinterpret_cast<DoubleVec*>(totals + i);
        if (is_fresh) total = DoubleVec{};
        total += __builtin_convertvector(sum, DoubleVec);
      }
    }
  }

  void write_totals(Index vector) const {
    float* const sums = sums_.mine();
    for (Index i = 0; i < sums_size_; i += kLanes) {
      DoubleVec total{};
      for (Index part = 0; part < args_.parts; ++part) {
        const double* const totals = totals_ + part * totals_size_ + vector * sums_size_;
        total += *reinterpret_cast<const DoubleVec*>(totals + i);
      }
      store(sums + i, __builtin_convertvector(total, Vec));
    }
    const Range groups{vector * kLanes, min((vector + 1) * kLanes, args_.groups)};
    each_filter(args_.grad_weight, args_.grad_bias, groups, sums,
                [&](const Images<float>& array, const Box& box, const Planes& from) {
                  if (array.data) write_box(array, outputs_, box, from);
                });
  }

  const GroupedBackward& args_;
  const CellAxis rows_, columns_;
  const Index sums_size_, totals_size_;
  const bool needs_weights_, needs_biases_;
  const bool is_direct_;  // the sums go straight to grad_x
  PlaneBuffer branches_, grad_, grad_x_, addend_;
  PerThread<float> sums_;
  double* totals_ = nullptr;
  Offset *cells_ = nullptr, *phase_terms_ = nullptr;
  Phase* row_phases_ = nullptr;
  ColumnPhase* column_phases_ = nullptr;
};

}  // namespace
}  // namespace grouped

void grouped_backward(const GroupedBackward& args) {
  run_on_threads(grouped::Backward(args), args.threads);
}

}  // namespace bconv::BCONV_ISA
