// The processor's widest vector of floats, by the vector extensions of GCC and Clang.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512F__)
constexpr int64_t kLanes = 16;
#elif defined(__AVX__)
constexpr int64_t kLanes = 8;
#else
constexpr int64_t kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));

// Stands in for -inf, as FLOOR does in losses/logits.py.
constexpr float kFloor = -1e30f;

inline Vec splat(float value) { return value - Vec{}; }

inline Vec load(const float* from, int64_t count = kLanes, float filler = 0) {
  Vec values = splat(filler);
  std::memcpy(&values, from, 4 * count);
  return values;
}

inline void store(float* to, Vec values, int64_t count = kLanes) {
  std::memcpy(to, &values, 4 * count);
}

// The upper half of a float. Tensors may hold these, but all arithmetic is in floats.
struct Bf16 {
  uint16_t bits;
};

using BitsVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bf16Vec = uint16_t __attribute__((vector_size(2 * kLanes)));

inline Vec load(const Bf16* from, int64_t count = kLanes) {
  Bf16Vec halves = {};
  std::memcpy(&halves, from, 2 * count);
  return (Vec)(__builtin_convertvector(halves, BitsVec) << 16);
}

// Rounds to the nearest, and a tie to the even one, as torch does.
inline void store(Bf16* to, Vec values, int64_t count = kLanes) {
  BitsVec bits = (BitsVec)values, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  Bf16Vec halves = __builtin_convertvector(values == values ? rounded : 0x7fc0, Bf16Vec);
  std::memcpy(to, &halves, 2 * count);
}

// Calls `body(first, count)` for each vector of a row. Only the last may be short.
template <typename Body>
inline void for_vectors(int64_t size, Body body) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) body(first, kLanes);
  if (first < size) body(first, size - first);
}

template <typename From, typename To>
inline void convert(const From* from, int64_t size, To* to) {
  for_vectors(size, [=](int64_t i, int64_t count) { store(to + i, load(from + i, count), count); });
}

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <int kFirst, int... kLane>
inline Vec interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, IntVec{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Lanes of `a` and `b` in turn, from lane `kFirst` of each.
template <int kFirst>
inline Vec interleave(Vec a, Vec b) {
  return interleave<kFirst>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <typename Combine>
inline float reduce(Vec x, Combine combine) {
  for (int bit = 1; bit < kLanes; bit *= 2)
    x = combine(interleave<0>(x, x), interleave<kLanes / 2>(x, x));
  return x[0];
}

inline float largest(Vec values) { return reduce(values, max); }

inline float total(Vec values) {
  return reduce(values, [](Vec a, Vec b) { return a + b; });
}

// e^x for x <= 0, as 2^n times a polynomial in the remainder. NaN stays NaN.
// Below e^-50 it gives zero, since products of such numbers would be denormal, which is slow.
inline Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding this leaves the nearest integer in the low bits.
  constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;
  Vec shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  Vec rest = x - n * kLog2High - n * kLog2Low, series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = series * rest + term;
  Vec power = (Vec)(((IntVec)shifted << 23) + (127 << 23));
  return x < -50 ? Vec{} : series * power;
}

// Exports pointers to a kernel's two forms, under the names that `kernels.run` looks for.
#define EXPORT(name, kernel)           \
  extern "C" {                         \
  auto name##_float32 = kernel<float>; \
  auto name##_bfloat16 = kernel<Bf16>; \
  }
