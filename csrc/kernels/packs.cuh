// Loads and stores of four consecutive elements of any float type, with fp32 arithmetic between.
//
// Element types are run-time values, so one launch serves every mixture of them. Fetching is apart
// from decoding so that a thread has all its loads in flight before it waits for the first.
#pragma once

#include "params.h"

namespace lionk {

constexpr int kPack = 4;

struct Pack {
  float v[kPack];
};

// Where a pack lies in its arrays. The last pack of a row or tensor has fewer than four elements.
struct Span {
  int64_t index;
  int size;
};

LIONK_DEVICE Span span(int64_t index, int64_t remaining) {
  return {index, remaining >= kPack ? kPack : remaining > 0 ? static_cast<int>(remaining) : 0};
}

// An address from a table is generic to the compiler unless it is told otherwise.
template <class Word>
LIONK_DEVICE Word* global(uint64_t address) {
  Word* pointer = reinterpret_cast<Word*>(address);
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

template <class Word>
LIONK_DEVICE Word load_word(uint64_t address) {
  return *global<Word>(address);
}

template <class Word>
LIONK_DEVICE void store_word(uint64_t address, Word word) {
  *global<Word>(address) = word;
}

// The bits of a pack, zero beyond its size. 16-bit types use x and y only.
LIONK_DEVICE uint4 fetch(Array array, Span at) {
  uint4 bits = make_uint4(0, 0, 0, 0);
  if (array.format == kF32) {
    const uint64_t address = array.address + 4 * at.index;
    if (at.size == kPack && address % 16 == 0) return load_word<uint4>(address);
    if (at.size > 0) bits.x = load_word<uint32_t>(address);
    if (at.size > 1) bits.y = load_word<uint32_t>(address + 4);
    if (at.size > 2) bits.z = load_word<uint32_t>(address + 8);
    if (at.size > 3) bits.w = load_word<uint32_t>(address + 12);
    return bits;
  }
  const uint64_t address = array.address + 2 * at.index;
  if (at.size == kPack && address % 8 == 0) {
    const uint2 pairs = load_word<uint2>(address);
    return make_uint4(pairs.x, pairs.y, 0, 0);
  }
  if (at.size > 0) bits.x = load_word<uint16_t>(address);
  if (at.size > 1) bits.x |= uint32_t{load_word<uint16_t>(address + 2)} << 16;
  if (at.size > 2) bits.y = load_word<uint16_t>(address + 4);
  if (at.size > 3) bits.y |= uint32_t{load_word<uint16_t>(address + 6)} << 16;
  return bits;
}

LIONK_DEVICE void put(Array array, Span at, uint4 bits) {
  if (array.format == kF32) {
    const uint64_t address = array.address + 4 * at.index;
    if (at.size == kPack && address % 16 == 0) return store_word(address, bits);
    if (at.size > 0) store_word(address, bits.x);
    if (at.size > 1) store_word(address + 4, bits.y);
    if (at.size > 2) store_word(address + 8, bits.z);
    if (at.size > 3) store_word(address + 12, bits.w);
    return;
  }
  const uint64_t address = array.address + 2 * at.index;
  if (at.size == kPack && address % 8 == 0) return store_word(address, make_uint2(bits.x, bits.y));
  if (at.size > 0) store_word(address, static_cast<uint16_t>(bits.x));
  if (at.size > 1) store_word(address + 2, static_cast<uint16_t>(bits.x >> 16));
  if (at.size > 2) store_word(address + 4, static_cast<uint16_t>(bits.y));
  if (at.size > 3) store_word(address + 6, static_cast<uint16_t>(bits.y >> 16));
}

LIONK_DEVICE Pack decode_f16(uint2 bits) {
  const float2 low = ptx::unpack_f16(bits.x), high = ptx::unpack_f16(bits.y);
  return {{low.x, low.y, high.x, high.y}};
}

LIONK_DEVICE uint2 encode_f16(const Pack& pack, float factor = 1.0f) {
  return make_uint2(ptx::pack_f16(factor * pack.v[0], factor * pack.v[1]),
                    ptx::pack_f16(factor * pack.v[2], factor * pack.v[3]));
}

LIONK_DEVICE Pack decode(int format, uint4 bits) {
  if (format == kF16) return decode_f16(make_uint2(bits.x, bits.y));
  if (format == kBF16) {
    bits = make_uint4(bits.x << 16, bits.x & 0xffff0000u, bits.y << 16, bits.y & 0xffff0000u);
  }
  return {{__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
           __uint_as_float(bits.w)}};
}

LIONK_DEVICE uint4 encode(int format, const Pack& pack) {
  const float* v = pack.v;
  if (format == kF16) return make_uint4(ptx::pack_f16(v[0], v[1]), ptx::pack_f16(v[2], v[3]), 0, 0);
  if (format == kBF16) {
    return make_uint4(ptx::pack_bf16(v[0], v[1]), ptx::pack_bf16(v[2], v[3]), 0, 0);
  }
  return make_uint4(__float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]),
                    __float_as_uint(v[3]));
}

LIONK_DEVICE void store(Array array, Span at, const Pack& pack) {
  put(array, at, encode(array.format, pack));
}

// The bits of the power of two at or below |value|, kept within [2^lowest, 2^126].
LIONK_DEVICE uint32_t binade(float value, int lowest) {
  const int bits = __float_as_uint(value) & 0x7f800000u;
  return min(max(bits, (127 + lowest) << 23), (127 + 126) << 23);
}

LIONK_DEVICE float reciprocal_of_binade(uint32_t bits) {
  return __uint_as_float((254u << 23) - bits);
}

}  // namespace lionk
