// Small matrices that stay in cache, with sides that are multiples of kLanes.
#pragma once

#include <memory>

#include "vector.h"

inline int64_t padded(int64_t size) { return (size + kLanes - 1) / kLanes * kLanes; }

struct Matrix {
  float* data;
  int64_t row_stride, column_stride = 1;

  float* operator[](int64_t row) const { return data + row * row_stride; }
  Matrix from(int64_t row, int64_t column) const { return {(*this)[row] + column, row_stride}; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
  void clear(int64_t first, int64_t last) const { std::fill((*this)[first], (*this)[last], 0); }
};

// A matrix with memory of its own. Rows a power of two apart would compete for the cache's sets.
struct Buffer : Matrix {
  std::unique_ptr<Vec[]> memory;

  Buffer(int64_t rows, int64_t columns) : Matrix{nullptr, columns + kLanes * (columns > 64)} {
    memory.reset(new Vec[rows * row_stride / kLanes]());
    data = reinterpret_cast<float*>(memory.get());
  }
};

// Shuffling a square tile's halves together, once for each bit of its side, transposes it.
inline void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; i += kLanes) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      Vec tile[kLanes], next[kLanes];
      for (int n = 0; n < kLanes; ++n) tile[n] = load(from[i + n] + j);
      for (int bit = 1; bit < kLanes; bit *= 2) {
        for (int n = 0; n < kLanes / 2; ++n) {
          next[2 * n] = interleave<0>(tile[n], tile[n + kLanes / 2]);
          next[2 * n + 1] = interleave<kLanes / 2>(tile[n], tile[n + kLanes / 2]);
        }
        std::copy_n(next, kLanes, tile);
      }
      for (int n = 0; n < kLanes; ++n) store(to[j + n] + i, tile[n]);
    }
  }
}

// c = a b, or with `adds` c += a b. Only `a` may be transposed. A tile of c stays in registers:
// four rows of `kVectors`, and then of fewer for the columns that are left.
template <int kVectors = kLanes == 16 ? 4 : 3>
void multiply(Matrix c, Matrix a, Matrix b, int64_t rows, int64_t depth, int64_t columns,
              bool adds = false) {
  int64_t j = 0;
  for (; j + kVectors * kLanes <= columns; j += kVectors * kLanes) {
    for (int64_t i = 0; i < rows; i += 4) {
      Vec sums[4][kVectors];
      for (int r = 0; r < 4; ++r)
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = adds ? load(c[i + r] + j + v * kLanes) : Vec{};
      for (int64_t k = 0; k < depth; ++k)
        for (int r = 0; r < 4; ++r)
          for (int v = 0; v < kVectors; ++v)
            sums[r][v] += a[i + r][k * a.column_stride] * load(b[k] + j + v * kLanes);
      for (int r = 0; r < 4; ++r)
        for (int v = 0; v < kVectors; ++v) store(c[i + r] + j + v * kLanes, sums[r][v]);
    }
  }
  if constexpr (kVectors > 1) {
    if (j < columns)
      multiply<kVectors - 1>(c.from(0, j), a, b.from(0, j), rows, depth, columns - j, adds);
  }
}
