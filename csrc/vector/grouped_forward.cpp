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
        if (place != tile / images_) {
          place = tile / images_;
          patch = patch_of(outputs_of(args_.rows, place / across_, args_.y.height),
                           outputs_of(args_.columns, place % across_, args_.y.width));
          begin_patch(patch, patch.columns.size());
        }
        each_band(patch, tile % images_, vectors,
                  [&](const Region& band, const Region& next, Index slot) {
                    look_ahead(patch, band, next);
                    run_band(patch, band, slot);
                  });
      }
    });
  }

 private:
  void look_ahead(const Patch& patch, const Region& band, const Region& next) const {
    lookahead().clear();
    expect_to_write(output_copier_, args_.y, band);
    input_copier_.expect(args_.x, new_inputs(patch, next), lookahead());
    lookahead().spread(multiplications(band));
  }

  void run_band(const Patch& patch, const Region& region, Index slot) const {
    Planes branches = branches_.mine();
    branches.pitch = region.columns.size();
    read_x(patch, region, slot);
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
