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
      : GroupedPass(args, args.y.channels, args.y.height, args.y.width),
        args_(args),
        is_direct_(is_plain() && takes_sums(args.y, outputs_)) {
    const Index rows = args.rows.step, pitch = vectors_in(args.columns.step) * kLanes;
    build(args, [&](Arena& arena) {
      reserve(arena, rows, args.columns.step);
      branches_.reserve(arena, args.threads, together_ * planes_, rows, pitch, unit_);
      if (args.addend.data)
        addend_.reserve(arena, args.threads, together_ * outputs_, rows, pitch, unit_);
    });
    fill_tables(is_direct_ ? vector_step(args.y) : kLanes);
  }

  void run() const {
    Index place = -1;
    const auto run_tile = [&](Index, const WorkUnit& work, const WorkUnit& next) {
      Box box = box_of(work);
      if (std::exchange(place, work.place) != work.place) clear_padding(box.rows, box.columns);
      look_ahead(box_of(next), multiplications(box, work.slots));
      each_copy(work.slots, [&](Range slots, Index before) {
        box.groups = groups_of(slots);
        run_slots(box, slots.size(), before);
      });
    };
    share_out(run_tile, [](Index, Range) {});
  }

 private:
  Box box_of(const WorkUnit& work) const {
    return {work.image, groups_of(work.slots),
            outputs_of(args_.rows, work.place / across_, args_.y.height),
            outputs_of(args_.columns, work.place % across_, args_.y.width)};
  }

  void look_ahead(const Box& next, Index work) const {
    lookahead().clear();
    prefetch_later(args_.x, inputs_, inputs_for(next));
    prefetch_later(args_.y, outputs_, next);
    lookahead().spread(work);
  }

  void run_slots(const Box& box, Index slots, Index before) const {
    const Planes x = read_x(box);
    const Planes all = is_direct_ ? in_place(args_.y, outputs_, box)
                                  : branches_.mine(vectors_in(box.columns.size()) * kLanes);
    for (Index slot = 0; slot < slots; ++slot) {
      const Planes branches = all.from(slot * planes_);
      convolve(box, x.at(slot * inputs_), filters(before + slot), branches);
      if (!is_plain()) apply_gate(branches, box.rows.size() * branches.pitch);
    }
    if (is_direct_) return;
    write_sum(args_.y, outputs_, box, {all.data, args_.branches * all.stride, all.pitch, unit_},
              addend_);
  }

  // The result replaces u.
  void apply_gate(const Planes& branches, Index size) const {
    with_gate(args_.gate, args_.branches, [&]<class G, int Branches>() BCONV_INLINE_LAMBDA {
      for (Index plane = 0; plane < planes_; plane += Branches) {
        float *const u = branches.at(plane), *const v = branches.at(plane + Branches - 1);
        for (Index j = 0; j < size; j += kLanes) {
          const G gate(load(u + j));
          store(u + j, Branches == 2 ? gate.value * load(v + j) : gate.value);
        }
      }
    });
  }

  const GroupedForward& args_;
  const bool is_direct_;  // the sums go straight to y
  PlaneBuffer branches_, addend_;
};

}  // namespace
}  // namespace grouped

void grouped_forward(const GroupedForward& args) {
  run_on_threads(grouped::Forward(args), args.threads);
}

}  // namespace bconv::BCONV_ISA
