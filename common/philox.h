// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), for one GPU thread or a CPU vector.
#pragma once

#include "common/portable.h"

namespace jaxnorm {

template <typename Word>
struct Product {
  Word high;
  Word low;
};

// Turns the counter `words` into random bits. `multiply(word, factor)` gives a Product.
template <typename Word, typename Multiply>
JAXNORM_INLINE void philox(Word (&words)[4], uint32_t key0, uint32_t key1, Multiply multiply) {
  JAXNORM_UNROLL
  for (uint32_t round = 0; round < 10; ++round) {
    const Product<Word> a = multiply(words[0], 0xD2511F53), b = multiply(words[2], 0xCD9E8D57);
    words[0] = b.high ^ (words[1] ^ (key0 + round * 0x9E3779B9));
    words[1] = b.low;
    words[2] = a.high ^ (words[3] ^ (key1 + round * 0xBB67AE85));
    words[3] = a.low;
  }
}

}  // namespace jaxnorm
