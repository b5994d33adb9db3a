// A cache of transformed filters, for inference on small batches, where transforming the
// filters would take longer than using them. Each thread has its own.
#pragma once

#include "api.h"

namespace bconv {

struct CachedFilters {
  char* data;  // null if these weights cannot be cached
  bool ready;  // if not, the caller must fill it in
};

// An entry is trusted only after its copy of the weights has been compared byte for byte, since
// nothing else shows an edit through `.data`.
CachedFilters cached_filters(const Convolution& conv, int lanes, std::size_t bytes);

void release_cached_filters();

}  // namespace bconv
