// A plane is one vector of channels, over all of a tile's pixels or frequencies.
#pragma once

#include "simd.h"

namespace bconv::BCONV_ISA {

// How channels are numbered into planes. The branches, or the phases, take turns.
struct Planes {
  Index channels, branches;
  Index first = 0, count = vectors_for(channels) * branches;

  // All lanes of the first full() planes are in use, and last_lanes() of the others.
  Index full() const { return channels / kLanes * branches - first; }
  Index last_lanes() const { return channels % kLanes; }
  Index lanes(Index plane) const { return plane < full() ? kLanes : last_lanes(); }
  // Of a matrix that has a row for each lane of each plane.
  Index rows() const { return (count - 1) * kLanes + lanes(count - 1); }
  Index branch_of(Index row) const { return row / kLanes % branches; }
  Index channel_of(Index row) const { return row / kLanes / branches * kLanes + row % kLanes; }

  Planes part(Index from, Index most) const {
    return {channels, branches, first + from, min(most, count - from)};
  }
};

}  // namespace bconv::BCONV_ISA
