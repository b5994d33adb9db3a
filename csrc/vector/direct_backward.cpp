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
      pixel_pairs_ = paired_ ? arena.take<Vec>(args.teams * strips_ * strip_size_) : g_;
      grad_slots_ = arena.take<Vec>(args.teams * slots_size_);
      output_rows_ = arena.take<Index>(branches_ * outputs_);
      output_offsets_ = arena.take<Index>(branches_ * outputs_);
      copies_ = arena.take<float>((args.teams - 1) * branches_ * weight_size_);
      pieces_.reserve(arena, args.threads,
                      max(kPieceTerms, piece_strips * kTermsAtOnce) * kStripVectors);
      bias_sums_.reserve(arena, args.teams, out_.count);
    });
    fill_tables();
    bias_sums_.clear(args.teams);
    for (Index row = 0; row < out_.rows(); ++row) {
      if (out_.channel_of(row) >= outputs_ || (paired_ && row / kLanes % 2)) continue;
      output_rows_[depth_] = row;
      output_offsets_[depth_++] = plane_start(row / kLanes) * kLanes + row % kLanes;
    }
  }

  void run() const {
    run_blocks(
        wants_input_ ? tiling_.colours() : 1, members_, 0,
        [&](const WorkItem& item, Index number) {
          const Group in(inputs_, number);
          if (wants_weights_) fill_input(item, in);
          if (wants_weights_ && paired_) pair_inputs(item, in);
          if (wants_input_) clear_slot(item, in, grad_slots(item.block));
          fill_grad(item, Group(outputs_, number));
        },
        [&](const Block& block, Index member) { multiply(block, member); },
        [](const Block&, Index) {},
        [&](const WorkItem& item, Index number) {
          if (!wants_input_) return;
          each_input_row(item, Group(inputs_, number), grad_slots(item.block),
                         [&](const Run& run, Vec* pixels) {
                           write_sum(args_.grad_x, args_.addend, run,
                                     [=](Index j) { return pixels[j]; });
                         });
        });
    if (wants_weights_ && args_.teams > 1) add_copies();
    if (thread_number() == thread_count() - 1) bias_sums_.write(args_);
  }

 private:
  Vec* g_of(const Block& block) const { return g_ + block.team * strips_ * strip_size_; }
  // For the sums over pixels.
  Vec* g_by_pixels(const Block& block) const { return pixel_pairs_ + (g_of(block) - g_); }
  Vec* grad_slots(const Block& block) const { return grad_slots_ + block.team * slots_size_; }
  Index plane_start(Index plane) const {
    return plane / kStripVectors * strip_size_ + plane % kStripVectors;
  }

  float* weight_sums(Index team, Index branch) const {
    if (team == 0) return args_.grad_weight[branch].data;
    return copies_ + ((team - 1) * branches_ + branch) * weight_size_;
  }

  void fill_grad(const WorkItem& item, Group group) const {
    for (Index i = 0; i < item.tile.rows.outputs; ++i) {
      for (Index v = group.first; v < group.first + group.count; ++v) {
        Vec* row = g_of(item.block) + plane_start(v * branches_) + strip_row(item.slot, i);
        read_gated(args_, output_run(item.tile, v, i), {row, kStripVectors},
                   {row + 1, kStripVectors}, [](int, Vec) {});
      }
      if (paired_) pair_grad(item, i, group.first * branches_, group.count * branches_);
    }
  }

  void pair_inputs(const WorkItem& item, Group group) const {
    const Index width = args_.columns.transform, stride = args_.columns.stride;
    const Index with_partner = item.tile.columns.outputs > 1 ? width - stride : 0;
    for (Index v = group.first; v < group.first + group.count; ++v) {
      for (Index i = 0; i < args_.rows.transform; ++i) {
        Vec* const row = x_slots(item.block) + v * plane_size_ + slot_row(item.slot, i);
        for (Index j = 0; j < width; ++j)
          row[j] = pair_of(row[j], j < with_partner ? row[j + stride] : Vec{});
      }
    }
  }

  // Pairs one row of g twice: by planes in place, and by pixels into a buffer of their own.
  void pair_grad(const WorkItem& item, Index row, Index first_plane, Index planes) const {
    const Index columns = item.tile.columns.outputs;
    for (Index plane = 0; plane < planes; plane += 2) {
      const Index start = plane_start(first_plane + plane) + strip_row(item.slot, row);
      Vec *const g = g_of(item.block) + start, *const pairs = g_by_pixels(item.block) + start;
      for (Index j = 0; j < columns; j += 2) {
        Vec values[2][2] = {};  // [pixel][plane]
        unroll<4>([&](int n) BCONV_INLINE_LAMBDA {
          if (j + n / 2 < columns && plane + n % 2 < planes)
            values[n / 2][n % 2] = round_to_bfloat16(g[(j + n / 2) * kStripVectors + n % 2]);
        });
        const Index first = pair_start(j, columns);
        unroll<2>([&](int k) BCONV_INLINE_LAMBDA {
          if (j + k < columns) g[(j + k) * kStripVectors] = pair_of(values[k][0], values[k][1]);
          pairs[first * kStripVectors + k] =
              first == j ? pair_of(values[0][k], values[1][k]) : pair_of(Vec{}, values[0][k]);
        });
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
    const Offsets terms = paired_ ? list_pixels(block, true) : pixels;
    if (wants_weights_) add_to_weights(block, terms, member - first, members_ - first);
    if (args_.grad_bias[0])
      add_to_biases(block, terms, Share(out_.count, member - first, members_ - first));
  }

  // A column is one tap of one vector of inputs.
  void scatter_to_inputs(const Block& block, Offsets pixels, Share vectors) const {
    const Index together = max(1, kStripVectors / taps_);
    for (Index vector = vectors.first; vector < vectors.end; vector += together) {
      const Index columns = min(together, vectors.end - vector) * taps_;
      const Index width = ceil_div(columns, ceil_div(columns, kStripVectors));
      for (Index first = 0; first < depth_; first += kTermsAtOnce) {
        const Offsets terms = packed(output_offsets_ + first, min(kTermsAtOnce, depth_ - first));
        pack_taps(vector, columns, width, first, terms.count);
        Vec* piece = pieces_.mine();
        for (Index column = 0; column < columns;
             column += width, piece += kTermsAtOnce * kStripVectors) {
          Index offsets[kStripVectors];
          for (Index j = 0; j < width; ++j) {
            offsets[j] = (vector + (column + j) / taps_) * plane_size_ * kLanes +
                         tap_offset((column + j) % taps_);
          }
          add_products(args_.factors, floats(g_of(block)), floats(piece), floats(grad_slots(block)),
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
    const auto read = [&](Index row, Vec* to, auto&& combine) {
      for (Index vector = first_vector, done = 0, j = 0; done < columns; ++vector, done += taps_) {
        const Run run{out_.channel_of(row), vector, 0, 0, taps_};
        read_pixels(banks[out_.branch_of(row)], run, [&](Index, Vec value) {
          to[j] = combine(to[j], value);
          if (++j < width) return;
          j = 0;
          to += kTermsAtOnce * kStripVectors;
        });
      }
    };
    for (Index k = 0; k < count; ++k) {
      const Index row = output_rows_[first + k];
      Vec* const to = pieces_.mine() + k * kStripVectors;
      read(row, to, [&](Vec, Vec value) { return paired_ ? pair_of(value, Vec{}) : value; });
      if (!paired_ || out_.channel_of(row + kLanes) >= outputs_) continue;
      read(row + kLanes, to, [](Vec pair, Vec value) { return pair_of(first_of(pair), value); });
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
      add_products(args_.factors, floats(x_slots(block)),
                   floats(g_by_pixels(block) + strip * strip_size_), floats(piece), terms, pixels,
                   columns, false);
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
      const float* g = floats(g_by_pixels(block) + plane_start(plane));
      for (Index first = 0; first < pixels.count; first += kTermsAtOnce) {
        Vec sum{};
        for (Index p = first; p < min(first + kTermsAtOnce, pixels.count); ++p) {
          const Vec value = load(g + pixels.other[p]);
          sum += paired_ ? first_of(value) + second_of(value) : value;
        }
        bias_sums_.add(block.team, plane, sum);
      }
    }
  }

  void add_copies() const {
    for (const Index vector : MyShare(vectors_for(weight_size_))) {
      const Index first = vector * kLanes;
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
  Vec *g_, *pixel_pairs_, *grad_slots_;
  // The terms of the input's gradient: lanes of g's planes, and their offsets into a pixel of g.
  Index *output_rows_, *output_offsets_, depth_ = 0;
  float* copies_;
  PerThread<Vec> pieces_;
  BiasSums bias_sums_;
};

}  // namespace

void direct_backward(const ConvBackward& args) {
  run_on_threads(DirectBackwardPass(args), args.threads);
}

}  // namespace bconv::BCONV_ISA
