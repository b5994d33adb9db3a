// With g = [grad·v·gate′(u), grad·gate(u)] and W = [U, V],
//   grad_x[pixel + tap] += Σ_output g[pixel][output]·W[output][tap],
//   grad_W[term] = Σ_pixel x[pixel + term]·g[pixel].
//
// The input's gradient is scattered into slots shaped as x's, so a stride costs nothing. The first
// team sums the weights' gradient in place and the others in copies, added in order at the end.
#include "direct.h"
#include "entry.h"

namespace bconv::BCONV_ISA {
namespace {

class DirectBackwardPass : DirectPass {
 public:
  explicit DirectBackwardPass(const ConvBackward& args)
      : DirectPass(args),
        args_(args),
        wants_input_(args.grad_x.data),
        wants_weights_(args.grad_weight[0].data),
        weight_size_(outputs_ * terms_) {
    const Index piece_strips = ceil_div(taps_, kStripVectors);
    Arena::build([&](Arena& arena) {
      reserve(arena);
      g_ = arena.take<Vec>(args.teams * strips_ * strip_size_);
      grad_slots_ = arena.take<Vec>(args.teams * slots_size_);
      output_offsets_ = arena.take<Index>(branches_ * outputs_);
      copies_ = arena.take<float>((args.teams - 1) * branches_ * weight_size_);
      pieces_.reserve(arena, args.threads,
                      max(kPieceTerms, piece_strips * kTermsAtOnce) * kStripVectors);
      bias_sums_.reserve(arena, args.teams, output_planes());
    });
    fill_tables();
    bias_sums_.clear(args.teams);
    for (Index branch = 0; branch < branches_; ++branch) {
      for (Index output = 0; output < outputs_; ++output) {
        output_offsets_[branch * outputs_ + output] =
            plane_start(output / kLanes * branches_ + branch) * kLanes + output % kLanes;
      }
    }
  }

  void run() const {
    run_blocks(
        wants_input_ ? tiling_.colours() : 1, members_,
        [&](const Seat& seat, Index number) {
          const Group in(inputs_, number);
          if (wants_weights_) fill_input(seat, in);
          if (wants_input_) clear_slot(seat, in, grad_slots(seat.block));
          fill_grad(seat, Group(outputs_, number));
        },
        [&](const Block& block, Index member) { multiply(block, member); }, [](const Block&) {},
        [&](const Seat& seat, Index number) {
          if (!wants_input_) return;
          each_input_row(seat, Group(inputs_, number), grad_slots(seat.block),
                         [&](const Run& run, Vec* pixels) {
                           write_sum(args_.grad_x, args_.addend, run,
                                     [=](Index j) { return pixels[j]; });
                         });
        });
    if (wants_weights_ && args_.teams > 1) add_copies();
#pragma omp single nowait
    bias_sums_.write(args_);
  }

 private:
  Vec* g_of(const Block& block) const { return g_ + block.team * strips_ * strip_size_; }
  Vec* grad_slots(const Block& block) const { return grad_slots_ + block.team * slots_size_; }
  Index plane_start(Index plane) const {
    return plane / kStripVectors * strip_size_ + plane % kStripVectors;
  }

  float* weight_sums(Index team, Index branch) const {
    if (team == 0) return args_.grad_weight[branch].data;
    return copies_ + ((team - 1) * branches_ + branch) * weight_size_;
  }

  void fill_grad(const Seat& seat, Group group) const {
    for (Index i = 0; i < seat.tile.rows.outputs; ++i) {
      for (Index v = group.first; v < group.first + group.count; ++v) {
        Vec* row = g_of(seat.block) + plane_start(v * branches_) + strip_row(seat.number, i);
        read_gated(args_, output_run(seat.tile, v, i), {row, kStripVectors},
                   {row + 1, kStripVectors}, [](int, Vec) {});
      }
    }
  }

  // Members that have no plane of the input's gradient take all of the weights'.
  void multiply(const Block& block, Index member) const {
    const Offsets pixels = list_pixels(block);
    const Index busy = wants_input_ ? min(members_, vectors_for(inputs_)) : 0;
    if (member < busy) scatter_to_inputs(block, pixels, Share(vectors_for(inputs_), member, busy));
    const Index first = 2 * busy <= members_ ? busy : 0;
    if (member < first) return;
    if (wants_weights_) add_to_weights(block, pixels, member - first, members_ - first);
    if (args_.grad_bias[0])
      add_to_biases(block, pixels, Share(output_planes(), member - first, members_ - first));
  }

  // A column is one tap of one vector of inputs.
  void scatter_to_inputs(const Block& block, Offsets pixels, Share vectors) const {
    const Index together = max(1, kStripVectors / taps_), outputs = branches_ * outputs_;
    for (Index vector = vectors.first; vector < vectors.end; vector += together) {
      const Index columns = min(together, vectors.end - vector) * taps_;
      const Index width = ceil_div(columns, ceil_div(columns, kStripVectors));
      for (Index first = 0; first < outputs; first += kTermsAtOnce) {
        const Offsets terms = packed(output_offsets_ + first, min(kTermsAtOnce, outputs - first));
        pack_taps(vector, columns, width, first, terms.count);
        Vec* piece = pieces_.mine();
        for (Index column = 0; column < columns;
             column += width, piece += kTermsAtOnce * kStripVectors) {
          Index offsets[kStripVectors];
          for (Index j = 0; j < width; ++j) {
            offsets[j] = (vector + (column + j) / taps_) * plane_size_ * kLanes +
                         tap_offset((column + j) % taps_);
          }
          add_products(floats(g_of(block)), floats(piece), floats(grad_slots(block)),
                       {pixels.other, pixels.into_a, pixels.count}, terms,
                       {offsets, min(width, columns - column)}, true);
        }
      }
    }
  }

  // As [strip of `width` columns][output][column].
  void pack_taps(Index first_vector, Index columns, Index width, Index first, Index count) const {
    Images<const float> banks[2] = {args_.weight[0], args_.weight[1]};
    for (auto& bank : banks) {
      bank.column_stride = channels_first_ ? 1 : inputs_;
      bank.row_stride = 4 * bank.image_stride;  // what is prefetched
    }
    for (Index k = 0; k < count; ++k) {
      const Index branch = first + k >= outputs_, output = first + k - branch * outputs_;
      Vec* to = pieces_.mine() + k * kStripVectors;
      for (Index vector = first_vector, done = 0, j = 0; done < columns; ++vector, done += taps_) {
        read_pixels(banks[branch], {output, vector, 0, 0, taps_}, [&](Index, Vec value) {
          to[j] = value;
          if (++j < width) return;
          j = 0;
          to += kTermsAtOnce * kStripVectors;
        });
      }
    }
  }

  void add_to_weights(const Block& block, Offsets pixels, Index member, Index members) const {
    const Index size = min(kPieceTerms, round_up(ceil_div(terms_ * strips_, members), kLanes));
    const Index pieces = ceil_div(terms_, size);
    const Share units(strips_ * pieces, member, members);
    Vec* const piece = pieces_.mine();
    for (Index unit = units.first; unit < units.end; ++unit) {
      const Index strip = unit / pieces, first = unit % pieces * size;
      const Offsets terms = patch(first, min(size, terms_ - first));
      const Columns columns = strip_columns(strip);
      add_products(floats(x_slots(block)), floats(g_of(block) + strip * strip_size_), floats(piece),
                   terms, pixels, columns, false);
      for (Index j = 0; j < columns.count; ++j) {
        const Index plane = strip * kStripVectors + j;
        const Images<float> sums =
            as_matrix(Images<float>{weight_sums(block.team, plane % branches_)});
        in_parts({0, plane / branches_, 0, first, terms.count}, [&](const Run& run, Index done) {
          const Line line{piece + done * kStripVectors + j, kStripVectors};
          write_sum(sums, block.round ? read_only(sums) : Images<const float>{}, run,
                    [=](Index k) { return line[k]; });
        });
      }
    }
  }

  void add_to_biases(const Block& block, Offsets pixels, Share planes) const {
    for (Index plane = planes.first; plane < planes.end; ++plane) {
      const float* g = floats(g_of(block) + plane_start(plane));
      for (Index first = 0; first < pixels.count; first += kTermsAtOnce) {
        Vec sum{};
        for (Index p = first; p < min(first + kTermsAtOnce, pixels.count); ++p)
          sum += load(g + pixels.other[p]);
        bias_sums_.add(block.team, plane, sum);
      }
    }
  }

  void add_copies() const {
#pragma omp for schedule(static) nowait
    for (Index first = 0; first < weight_size_; first += kLanes) {
      const int count = int(min(kLanes, weight_size_ - first));
      for (Index branch = 0; branch < branches_; ++branch) {
        Vec sum{};
        for (Index team = 0; team < args_.teams; ++team)
          sum += load(weight_sums(team, branch) + first, count);
        store(weight_sums(0, branch) + first, sum, count);
      }
    }
  }

  const ConvBackward& args_;
  const bool wants_input_, wants_weights_;
  const Index weight_size_;
  Vec *g_, *grad_slots_;
  Index* output_offsets_;  // into a pixel of g
  float* copies_;
  PerThread<Vec> pieces_;
  BiasSums bias_sums_;
};

}  // namespace

void direct_backward(const ConvBackward& args) {
  run_on_threads(DirectBackwardPass(args), args.threads);
}

}  // namespace bconv::BCONV_ISA
