#include "filter_cache.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <vector>

#include "memory.h"
#include "threads.h"

namespace bconv {
namespace {

constexpr std::size_t kBudgetBytes = std::size_t{96} << 20;

using Key = std::vector<Index>;

// One layer's transformed filters, followed by a copy of each weight.
struct Entry {
  Key key;
  Mapping memory;
};

thread_local std::list<Entry> entries;  // the latest first

Index span(const Images<const float>& w) {
  return 1 + (w.count - 1) * w.image_stride + (w.channels - 1) * w.channel_stride +
         (w.height - 1) * w.row_stride + (w.width - 1) * w.column_stride;
}

std::size_t span_bytes(const Images<const float>& w) { return span(w) * element_bytes(w); }

Key key_of(const Convolution& conv, int lanes) {
  const Images<const float>& u = conv.weight[0];
  Key key{lanes, u.count, u.channels, u.height, u.width};
  for (const Axis& axis : {conv.rows, conv.columns}) {
    key.insert(key.end(), {axis.transform, axis.dilation, axis.stride});
  }
  for (const auto& w : conv.weight) {
    key.insert(key.end(), {reinterpret_cast<Index>(w.data), w.bfloat16, w.image_stride,
                           w.channel_stride, w.row_stride, w.column_stride});
  }
  return key;
}

}  // namespace

CachedFilters cached_filters(const Convolution& conv, int lanes, std::size_t bytes) {
  std::size_t total = bytes;
  for (int i = 0; i < conv.branches; ++i) total += span_bytes(conv.weight[i]);
  if (total > kBudgetBytes / 2) return {nullptr, false};

  const Key key = key_of(conv, lanes);
  const auto found = std::find_if(entries.begin(), entries.end(),
                                  [&](const Entry& entry) { return entry.key == key; });
  std::atomic<bool> ready = found != entries.end();
  if (ready) {
    entries.splice(entries.begin(), entries, found);
  } else {
    entries.push_front({key, Mapping(total)});
    std::size_t used = 0;
    entries.remove_if(
        [&](const Entry& entry) { return (used += entry.memory.size()) > kBudgetBytes; });
  }

  char* const filters = entries.front().memory.data();
  char* const copies[2] = {filters + bytes, filters + bytes + span_bytes(conv.weight[0])};
  parallel(conv.threads, [&] {
    for (const Index i : MyShare(conv.branches)) {
      const std::size_t size = span_bytes(conv.weight[i]);
      if (std::memcmp(copies[i], conv.weight[i].data, size)) {
        std::memcpy(copies[i], conv.weight[i].data, size);
        ready = false;
      }
    }
  });
  return {filters, ready};
}

void release_cached_filters() { entries.clear(); }

}  // namespace bconv
