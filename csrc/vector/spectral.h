// What the forward and backward passes of the spectral convolution share.
//
// A block's tiles are transformed, each into its own slot; the threads of a team divide the
// frequencies and multiply; then the slots are inverted. So the transformed filters are read once
// per block. A slot's results overwrite its inputs, to stay in cache. The last bin holds energies,
// from which each result's noise follows; see noise.h.
#pragma once

#include "chunked.h"
#include "filters.h"
#include "pass.h"
#include "row_repair.h"

namespace bconv::BCONV_ISA {

// A pass whose slots hold Fourier-transformed tiles.
class SpectralPass : protected Pass {
 protected:
  template <class Args>
  explicit SpectralPass(const Args& conv)
      : Pass(conv),
        height_(conv.rows.transform / conv.rows.stride),
        width_(conv.columns.transform / conv.columns.stride),
        phases_(conv.rows.stride * conv.columns.stride),
        in_{inputs_, phases_},
        energy_bin_(bins_of(height_, width_)),
        bins_(energy_bin_ + 1),
        area_(height_ * width_),
        taps_(conv.weight[0].height * conv.weight[0].width),
        scale_(1.0f / float(area_)) {}

  void reserve(Arena& arena, Index slot_planes, Index packed_planes) {
    const Index slots = round_up(conv_.block, kBlockRows);
    slot_planes_ = slot_planes;
    slots_ = arena.take<Complex>(conv_.teams * slots * slot_planes * plane_stride());
    units_ = arena.take<float>(conv_.teams * conv_.block);
    repairs_.reserve(arena, conv_.threads, RowRepair::scratch_size(taps_));
    if (!chunked_) packed_.reserve(arena, conv_.threads, slots * packed_planes);
    scratch_.reserve(arena, conv_.threads,
                     Transform::scratch_size(height_, width_, planes_at_once()));
  }

  Transform my_transform() const { return {height_, width_, planes_at_once(), scratch_.mine()}; }

  PhaseTaps taps_of(Index phase) const {
    return {conv_.weight[0], conv_.rows, conv_.columns, phase};
  }

  static Phase phase_of(const Span& span, const Axis& axis, Index phase) {
    return {span.input_position, span.inputs, 1, axis.stride, phase};
  }

  // Calls visit(first vector, vectors, their planes) for those of a group's inputs that share their
  // rows' way through the transform: all of them, or at a stride one at a time.
  template <class Visit>
  void each_part(Group group, FourierPlanes planes, Visit&& visit) const {
    const Index together = phases_ == 1 ? group.count : 1;
    for (Index v = 0; v < group.count; v += together) {
      visit(group.first + v, together, planes.planes(v * phases_));
    }
  }

  RowRepair my_repair() const { return RowRepair(repairs_.mine()); }

  FourierPlanes slot(const WorkItem& item) const { return slot(item.block, item.slot); }
  FourierPlanes slot(const Block& block, Index number) const {
    const Index position = block.team * round_up(conv_.block, kBlockRows) + number;
    return {slots_ + position * slot_planes_ * plane_stride() + margin_, plane_stride(), 1};
  }

  // One frequency of every slot, from `first_plane` on.
  Matrix slots_at(const Block& block, Index bin, Index first_plane, Index plane_step = 1) const {
    return {slot(block, 0).at(first_plane, bin), slot_planes_ * plane_stride(),
            plane_step * plane_stride()};
  }

  PackedTiles pack_slots(Matrix slots, Index tiles, Planes planes) const {
    const PackedTiles packed{packed_.mine(), tiles, planes};
    pack(slots, packed);
    return packed;
  }

  void prefetch_slots(const Block& block, Index bin, Prefetcher& prefetcher) const {
    prefetcher.add(slot(block, 0).at(0, bin), plane_stride(), block.tiles * slot_planes_);
  }

  // The energy bin gets the channels' norms.
  void transform_input(Transform& transform, const Tile& tile, Group group,
                       FourierPlanes planes) const {
    const Index across = conv_.columns.stride;
    each_part(group, planes, [&](Index first, Index vectors, FourierPlanes part) {
      for (Index row_phase = 0; row_phase < conv_.rows.stride; ++row_phase) {
        const Phase rows = phase_of(tile.rows, conv_.rows, row_phase);
        const FourierPlanes to = part.planes(row_phase * across);
        Norm norms[max(kGroupVectors, kLargestSpectralStride)];
        const auto fill = [&](Index i, const Lines& lines) {
          for (Index v = 0; v < vectors; ++v) {
            Staging staging;
            const PixelReader pixels(conv_.x, input_run(tile, first + v, rows.sample(i)), staging);
            for (Index phase = 0, plane = v * across; phase < across; ++phase, ++plane) {
              const Phase columns = phase_of(tile.columns, conv_.columns, phase);
              const Line line = lines(plane, columns.placed.first);
              Norm norm = norms[plane];
              for (Index j = 0; j < columns.placed.count; ++j)
                norm.add(line[j] = pixels[columns.sample(j)]);
              norms[plane] = norm;
            }
          }
        };
        transform.over(to).forward(vectors * across, rows.placed, to, fill);
        for (Index plane = 0; plane < vectors * across; ++plane) {
          *to.at(plane, energy_bin_) = {norms[plane].value(), Vec{}};
        }
      }
    });
  }

  // Turns each tile's norms into energies, in units of its largest, so that any scale is in range.
  void to_energies(const Block& block, Matrix norms, Index planes) const {
    for (Index tile = 0; tile < block.tiles; ++tile) {
      Vec most = Vec{} + 0x1p-126f;
      for (Index plane = 0; plane < planes; ++plane) {
        const Vec norm = norms.at(tile, plane)->re;
        most = norm > most ? norm : most;
      }
      unit(block, tile) = largest(most);
      for (Index plane = 0; plane < planes; ++plane) {
        Vec& norm = norms.at(tile, plane)->re;
        norm = energy(norm, 1 / unit(block, tile));
      }
    }
  }

  float& unit(const Block& block, Index tile) const {
    return units_[block.team * conv_.block + tile];
  }

  // The first half of the inverse of a tile's result, and the noise in each of its planes.
  void invert_columns(Transform& transform, const WorkItem& item, Index planes, FourierPlanes from,
                      Vec* levels) const {
    Noise noises[max(kGroupPlanes, kLargestSpectralStride)];
    for (Index plane = 0; plane < planes; ++plane) {
      noises[plane] = {from.at(plane, energy_bin_)->re, unit(item.block, item.slot), area_};
    }
    transform.inverse_columns(planes, from, [&](Index plane, const Complex* bins, Index count) {
      noises[plane].add(bins, count);
    });
    for (Index plane = 0; plane < planes; ++plane) levels[plane] = noises[plane].value();
  }

  const Index height_, width_, phases_;  // of the transform; see phases.h
  const Planes in_;
  const Index energy_bin_, bins_, area_, taps_;
  const float scale_;

 private:
  Index planes_at_once() const { return max(kGroupPlanes, conv_.columns.stride); }
  Index plane_stride() const { return (margin_ + bins_) | 1; }

  const Index margin_ = Transform::margin(height_, width_);
  Complex* slots_ = nullptr;
  Index slot_planes_ = 0;
  float* units_ = nullptr;
  PerThread<Vec> repairs_;
  PerThread<Packed> packed_;
  PerThread<Complex> scratch_;
};

}  // namespace bconv::BCONV_ISA
