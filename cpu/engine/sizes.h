// The sizes that both engines plan with.
#pragma once

#include <cstdint>

namespace jaxnorm::cpu {

// Arrays are worked on in tiles of at most this many values, which stay in L1 and L2.
inline constexpr int kTileWidth = 4096;
// A thread can keep this much of a row between its passes: about the size of L2.
inline constexpr int64_t kRowMemoryBytes = 1 << 20;
// Enough work to be worth waking a thread: about 20 microseconds.
inline constexpr int64_t kTaskElements = 1 << 16;
// Smaller results are left in the caches for whatever reads them next.
inline constexpr int64_t kNonTemporalBytes = 16 << 20;

}  // namespace jaxnorm::cpu
