// With g = [grad·v·gate′(u), grad·gate(u)] and W = [U, V],
//   grad_x[pixel + tap] += Σ_output g[pixel][output]·W[output][tap],
//   grad_W[term] = Σ_pixel x[pixel + term]·g[pixel].
//
// The input's gradient is scattered into slots of whole vectors, so a stride costs nothing. The
// first team sums the weights' gradient in place and the others in copies, added in order at the
// end.
#include "direct.h"
#include "entry.h"

namespace bconv::BCONV_ISA {
namespace {

class DirectBackwardPass : DirectPass {
 public:
  explicit DirectBackwardPass(const ConvBackward& args)
      : DirectPass(args, args.x.channels),
        args_(args),
        wants_input_(args.grad_x.data),
        wants_weights_(args.grad_weight[0].data),
        weight_size_(outputs_ * terms_),
        grad_x_(args, inputs_, kLanes) {
    const Index piece_strips = ceil_div(taps_, kStripVectors);
    Arena::build([&](Arena& arena) {
      reserve(arena);
      g_ = arena.take<Vec>(args.teams * strips_ * strip_size_);
      pixel_pairs_ = paired_ ? arena.take<Vec>(args.teams * strips_ * strip_size_) : g_;
      grad_x_.reserve(arena, args.teams);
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
        [&](const WorkItem& item, Index group) {
          if (wants_weights_) x_.fill(args_.x, item, group, false);
          if (wants_weights_ && paired_) x_.pair_pixels(item, group, args_.columns.stride);
          if (wants_input_) grad_x_.clear(item, group);
          fill_grad(item, Group(outputs_, group));
        },
        [&](const Block& block, Index member) { multiply(block, member); },
        [](const Block&, Index) {},
        [&](const WorkItem& item, Index group) {
          if (wants_input_) write_grad_x(item, group);
        });
    if (wants_weights_ && args_.teams > 1) add_copies();
    if (thread_number() == thread_count() - 1) bias_sums_.write(args_);
  }

 private:
  Vec* g_of(const Block& block) const { return g_ + block.team * strips_ * strip_size_; }
  // For the sums over pixels.
  Vec* g_by_pixels(const Block& block) const { return pixel_pairs_ + (g_of(block) - g_); }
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
      const Index last = (group.first + group.count - 1) * branches_;
      if (!wants_weights_ || !group.count || !is_shared(last)) continue;
      Vec* row = g_by_pixels(item.block) + plane_start(last) + strip_row(item.slot, i);
      for (Index j = 0; j < item.tile.columns.outputs; ++j, row += kStripVectors)
        row[0] = lower_halves(row[0], row[1]);
    }
  }

  void write_grad_x(const WorkItem& item, Index group) const {
    for (Index i = 0; i < item.tile.rows.inputs; ++i) {
      grad_x_.each_plane(item, group, [&](Index channel, const float* slot) {
        const float* const row = slot + grad_x_.inner_offset(item, i);
        write_sum(args_.grad_x, args_.addend, input_run(item.tile, channel / kLanes, i),
                  [=](Index j) { return load(row + j * kLanes); });
      });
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
    const Index busy = wants_input_ ? min(members_, vectors_for(inputs_)) : 0;
    if (member < busy) scatter_to_inputs(block, Share(vectors_for(inputs_), member, busy));
    const Index first = 2 * busy <= members_ ? busy : 0;
    if (member < first) return;
    const Offsets terms = list_pixels(block, x_, paired_);
    if (wants_weights_) add_to_weights(block, terms, member - first, members_ - first);
    if (args_.grad_bias[0])
      add_to_biases(block, terms, Share(out_.count, member - first, members_ - first));
  }

  // A column is one tap of one vector of inputs.
  void scatter_to_inputs(const Block& block, Share vectors) const {
    const Offsets pixels = list_pixels(block, grad_x_);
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
            offsets[j] = grad_x_.channel_offset((vector + (column + j) / taps_) * kLanes) +
                         tap_offset(grad_x_, (column + j) % taps_);
          }
          add_products(args_.factors, floats(g_of(block)), floats(piece), grad_x_.of(block),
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
      add_products(args_.factors, x_.of(block), floats(g_by_pixels(block) + strip * strip_size_),
                   floats(piece), terms, pixels, columns, false);
      for (Index j = 0; j < columns.count; ++j)
        unpack(block, strip * kStripVectors + j, first, terms.count, {piece + j, kStripVectors});
    }
  }

  // Transposes terms [first, first + count) of a plane's filters, onto the earlier blocks' sums.
  void unpack(const Block& block, Index plane, Index first, Index count, const Line from) const {
    float* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto [branch, output] = filter_of(plane, lane);
      rows[lane] = output < outputs_ ? weight_sums(block.team, branch) + output * terms_ : nullptr;
    }
    const bool adds = block.round > 0;
    for (Index k = 0; k < count; k += kLanes) {
      const int own = int(min(kLanes, count - k));
      Vec square[kLanes];
      unroll<kLanes>([&](int j) BCONV_INLINE_LAMBDA { square[j] = from[k + j]; });
      transpose(square);
      unroll<kLanes>([&](int lane) BCONV_INLINE_LAMBDA {
        if (!rows[lane]) return;
        float* const to = rows[lane] + first + k;
        prefetch(to + kPieceTerms);
        store(to, adds ? square[lane] + load(to, own) : square[lane], own);
      });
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
  Slots grad_x_;
  Vec *g_, *pixel_pairs_;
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
