// Rectangles of an array as planes, in which a lane is a group of channels. Plane i holds the
// i-th channel of each group, so no sum ever crosses the lanes.
#pragma once

#include "arena.h"
#include "lookahead.h"
#include "pixels.h"

namespace bconv::BCONV_ISA::grouped {

struct Range {
  Index first, end;

  Index size() const { return end - first; }
  Range within(Range outer) const {
    const Index start = min(max(first, outer.first), outer.end);
    return {start, max(start, min(end, outer.end))};
  }
};

struct Region {
  Index image, vector;
  Range rows, columns;
};

// In a kernel's own memory.
struct Planes {
  Vec* data;
  Index plane_stride, pitch;

  Vec* at(Index plane, Index row = 0, Index column = 0) const {
    return data + plane * plane_stride + row * pitch + column;
  }
  Planes from(Index row, Index column) const { return {at(0, row, column), plane_stride, pitch}; }
};

// Copies between planes and arrays that have `members` channels in each group. With a `fold`, that
// many images count as one, and their groups follow one another along the lanes.
class PlaneCopier {
 public:
  PlaneCopier(Index members, Index fold) : members_(members), fold_(fold) {}
  void reserve(Arena& arena, int threads);
  void fill_tables() const;

  // Lanes past the last group are read as zeros.
  void read(const Images<const float>& images, const Region& region, Planes to) const;
  void write(const Images<float>& images, const Region& region, Planes from) const;
  void expect(const Images<const float>& images, const Region& region, Lookahead& lookahead) const;

 private:
  // Lane i of a result is lane `lane[i]` of the vector numbered `source[i]`.
  struct Shuffle {
    IntVec source, lane;
    int distinct_sources[kLanes];
  };

  void shuffle(const Shuffle& how, const Vec* from, Index stride, Vec* to, Index length) const;
  void read_run(const Images<const float>& images, const Run& run, Vec* to, Index stride) const;
  void write_run(const Images<float>& images, const Run& run, const Vec* from, Index stride) const;
  void read_image(const Images<const float>& images, const Run& run, Vec* to, Index stride) const;
  void write_image(const Images<float>& images, const Run& run, const Vec* from,
                   Index stride) const;

  Index members_, fold_;
  Shuffle *to_planes_ = nullptr, *to_channels_ = nullptr;
  PerThread<Vec> rows_, image_, channels_;
};

}  // namespace bconv::BCONV_ISA::grouped
