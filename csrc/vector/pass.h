// How the threads share out a pass of a convolution, spectral or direct.
//
// They form teams, and each team takes its share of the tiles through in blocks. Its members fill
// a slot for each tile, divide the block's products among them, then drain the slots and refill
// them. Every sum has one order.
//
// Teams of one are fastest: no slot moves between cores, and nobody waits. Larger teams serve
// small batches, and wide layers, where the filters outweigh the tiles. A thread that is a team of
// its own and has finished joins another, since cores seldom run at one speed. That changes no
// result.
//
// With too few images, the teams take bands of them. Neighbouring bands add to the same rows of the
// input's gradient, so the backward pass takes the even bands first and then the odd ones.
#pragma once

#include <memory>

#include "../threads.h"
#include "pixels.h"
#include "planes.h"
#include "queue.h"
#include "tiles.h"

namespace bconv::BCONV_ISA {

// Vectors [first, first + count) of an array's channels. Empty past the last group.
struct Group {
  Group(Index channels, Index group)
      : first(group * kGroupVectors),
        count(max(0, min(kGroupVectors, vectors_for(channels) - first))),
        channels(min(count * kLanes, channels - first * kLanes)) {}

  const Index first, count, channels;
};

constexpr Index groups_for(Index channels) { return ceil_div(channels, kGroupVectors * kLanes); }

// Tiles [first, first + tiles), which a team multiplies together.
struct Block {
  Index team, round, first, tiles;
};

// A tile, its block, and the slot that it has in the block's buffers.
struct WorkItem {
  Tile tile;
  Block block;
  Index slot;
};

inline Run output_run(const Tile& tile, Index vector, Index row) {
  return {tile.image, vector, tile.rows.first_output + row, tile.columns.first_output,
          tile.columns.outputs};
}

inline Run input_run(const Tile& tile, Index vector, Index row) {
  return {tile.image, vector, tile.rows.first_input + row, tile.columns.first_input,
          tile.columns.inputs};
}

template <class AnyPass>
void run_on_threads(const AnyPass& pass, int threads) {
  parallel(threads, [&] {
    pass.run();
    finish_streams();
  });
}

// The base of every dense pass. It holds the tiling and runs the threads' loop over blocks.
class Pass {
 protected:
  Pass(const ConvForward& args) : Pass(args, args.y.height, args.y.width, 1) {}
  Pass(const ConvBackward& args) : Pass(args, args.grad.height, args.grad.width, 1 + args.banded) {}

  // Called by every thread, and ends in a barrier. fill and drain take (item, group). multiply
  // takes (block, task), and so does multiply_chunk, whose tasks follow. A team never drains tiles
  // of different colours at the same time.
  template <class Fill, class Multiply, class MultiplyChunk, class Drain>
  void run_blocks(Index colours, Index tasks, Index chunk_tasks, Fill&& fill, Multiply&& multiply,
                  MultiplyChunk&& multiply_chunk, Drain&& drain) const {
    const Index teams = conv_.teams, groups = groups_for(max(inputs_, outputs_));
    // Neighbouring tasks prefetch for each other.
    const Index runs = min(tasks, kRunsPerMember * members_);

    // OpenMP may have given fewer threads than were asked for.
    const Index thread = thread_number();
    const bool fixed = members_ > 1 && thread_count() >= teams * members_;

    const auto exchange = [&](Worker& worker, const Block& done, const Block& next) {
      for (Index colour = 0; colour < (done.tiles ? colours : 1); ++colour) {
        worker.run_static(max(done.tiles, next.tiles) * groups, [&](Index unit) {
          const Index number = unit / groups, group = unit % groups;
          if (number < done.tiles) {
            const Tile tile = tiling_[done.first + number];
            if (tile.colour % colours != colour) return;
            drain(WorkItem{tile, done, number}, group);
          } else if (colour > 0) {
            return;
          }
          if (number < next.tiles)
            fill(WorkItem{tiling_[next.first + number], next, number}, group);
        });
      }
    };
    const auto work_with = [&](Index team, Index stage) {
      Worker worker(queues_[stage * teams + team], thread % members_, fixed ? members_ : 1);
      Block done{};
      for (Index round = 0; round < stage_rounds_; ++round) {
        const Block current = block(team, stage, round);
        if (!current.tiles) break;
        exchange(worker, done, current);
        worker.run_static(runs, [&](Index run) {
          const Share share(tasks, run, runs);
          for (Index task = share.first; task < share.end; ++task) multiply(current, task);
        });
        worker.run_dynamic(chunk_tasks, [&](Index task) { multiply_chunk(current, task); });
        done = current;
      }
      exchange(worker, done, Block{});
    };

    barrier();
    for (Index stage = 0; stage < stages_; ++stage) {
      const Index own = thread / members_, visits = fixed ? own < teams : teams;
      for (Index i = 0; i < visits; ++i) work_with((own + i) % teams, stage);
      barrier();
    }
  }

  const Convolution& conv_;
  const Index inputs_, outputs_, branches_, members_;
  const Planes out_;  // output vector v of branch b is plane v·branches + b
  const bool chunked_;
  const Tiling tiling_;

 private:
  Pass(const Convolution& conv, Index output_height, Index output_width, Index stages)
      : conv_(conv),
        inputs_(conv.x.channels),
        outputs_(conv.weight[0].count),
        branches_(conv.branches),
        members_(conv.threads / conv.teams),
        out_{outputs_, branches_},
        chunked_(conv.chunk.rows > 0),
        tiling_{conv.x.count,
                {conv.rows, conv.x.height, output_height, conv.weight[0].height},
                {conv.columns, conv.x.width, output_width, conv.weight[0].width}},
        stages_(stages),
        grain_(!conv.banded ? tiling_.per_image()
               : stages > 1 ? tiling_.columns.tiles
                            : 1),
        stage_rounds_(ceil_div(ceil_div(grains(), conv.teams * stages) * grain_, conv.block)),
        queues_(new Queue[stages * conv.teams]) {}

  Index grains() const { return tiling_.images * tiling_.per_image() / grain_; }

  // Empty after the team's last round.
  Block block(Index team, Index stage, Index round) const {
    const Share share(grains(), team * stages_ + stage, conv_.teams * stages_);
    const Index first = share.first * grain_ + round * conv_.block;
    return {team, stage * stage_rounds_ + round, first,
            max(0, min(conv_.block, share.end * grain_ - first))};
  }

  static constexpr Index kRunsPerMember = 8;
  const Index stages_;
  const Index grain_;  // tiles that always go to one team
  const Index stage_rounds_;
  const std::unique_ptr<Queue[]> queues_;
};

}  // namespace bconv::BCONV_ISA
