// y = gate(u)·v + addend, with few channels in each group. The branches are not stored.
#include "entry.h"
#include "grouped.h"
#include "pass.h"

namespace bconv::BCONV_ISA {
namespace grouped {
namespace {

class Forward : GroupedPass {
 public:
  explicit Forward(const GroupedForward& args)
      : GroupedPass(args, args.y.channels, args.y.height, args.y.width), args_(args) {
    Arena::build([&](Arena& arena) {
      reserve(arena, args.rows.step, args.columns.step);
      branches_.reserve(arena, args.threads, 1, planes_, args.band, args.columns.step);
      addend_.reserve(arena, args.threads, 1, outputs_, args.band, args.columns.step);
    });
    fill_tables();
  }

  void run() const {
    Index place = -1;
    Patch patch{};
    share_out([&](Index, Range vectors, Range tiles) {
      for (Index tile = tiles.first; tile < tiles.end; ++tile) {
        if (place != tile / args_.x.count) {
          place = tile / args_.x.count;
          patch = patch_of(outputs_of(args_.rows, place / across_, args_.y.height),
                           outputs_of(args_.columns, place % across_, args_.y.width));
          begin_patch(patch, patch.columns.size());
        }
        for (Index row = patch.rows.first; row < patch.rows.end; row += args_.band) {
          const Range band{row, min(row + args_.band, patch.rows.end)};
          for (Index vector = vectors.first; vector < vectors.end; ++vector)
            run_band(patch, {tile % args_.x.count, vector, band, patch.columns},
                     vector - vectors.first);
        }
      }
    });
  }

 private:
  void run_band(const Patch& patch, const Region& region, Index slot) const {
    Planes branches = branches_.mine();
    branches.pitch = region.columns.size();
    read_x(patch, region.image, region.vector, slot, region.rows);
    convolve(patch, slot, region.rows, branches);
    if (!is_plain()) apply_gate(branches, region.rows.size() * branches.pitch);
    const Planes y{branches.data, args_.branches * branches.plane_stride, branches.pitch};
    add_addend(region, y, addend_.mine(), output_copier_, outputs_);
    output_copier_.write(args_.y, region, y);
  }

  // The result replaces u.
  void apply_gate(Planes branches, Index pixels) const {
    with_gate(args_.gate, args_.branches, [&]<class G, int Branches>() BCONV_INLINE_LAMBDA {
      for (Index plane = 0; plane < planes_; plane += Branches) {
        Vec *const u = branches.at(plane), *const v = branches.at(plane + Branches - 1);
        for (Index j = 0; j < pixels; ++j)
          u[j] = Branches == 2 ? G(u[j]).value * v[j] : G(u[j]).value;
      }
    });
  }

  const GroupedForward& args_;
  PlaneBuffer branches_, addend_;
};

}  // namespace
}  // namespace grouped

void grouped_forward(const GroupedForward& args) {
  run_on_threads(grouped::Forward(args), args.threads);
}

}  // namespace bconv::BCONV_ISA
