// Boxes of an array as planes in a kernel's own memory, in either of two forms. In both, no sum
// crosses the lanes.
//
//   by groups:  a lane is a group. Plane i holds the i-th channel of a vector of groups.
//   by columns: a lane is a column. A plane holds one channel, and any number of groups follow.
#pragma once

#include "lookahead.h"

namespace bconv::BCONV_ISA::grouped {

struct Range {
  Index first, end;

  Index size() const { return end - first; }
  Range within(Range outer) const {
    const Index start = min(max(first, outer.first), outer.end);
    return {start, max(start, min(end, outer.end))};
  }
};

// A rectangle of some groups of one image.
struct Box {
  Index image;
  Range groups, rows, columns;
};

// A view of planes, with strides in floats. `unit` is that of a column: kLanes by groups, and 1 by
// columns.
struct Planes {
  float* data;
  Index stride, pitch, unit;
  int lanes = kLanes;  // that a copy may overwrite, in each vector

  float* at(Index plane, Index row = 0, Index column = 0) const {
    return data + plane * stride + row * pitch + column * unit;
  }
  Planes from(Index plane, Index row = 0, Index column = 0) const {
    return {at(plane, row, column), stride, pitch, unit};
  }
};

// The array has `members` channels in each group. Vectors are filled up with zeros.
void read_box(const Images<const float>& images, Index members, const Box& box, const Planes& to);
void write_box(const Images<float>& images, Index members, const Box& box, const Planes& from);
// A box of floats where it lies.
Planes in_place(const Images<float>& images, Index members, const Box& box);
// Whether write_box goes past the caches.
bool will_stream(const Images<float>& images, Index members, bool by_columns);
void prefetch_box(const Images<const float>& images, Index members, const Box& box,
                  Lookahead& lookahead);

// By columns, a stride of 2 needs the even columns of a row first, and then the odd ones.
void split_columns(const Planes& from, const Planes& to, Index planes, Index rows);
// Of rows in which a vector of even columns alternates with one of odd columns.
void merge_columns(const Planes& both, Index planes, Index rows);

}  // namespace bconv::BCONV_ISA::grouped
