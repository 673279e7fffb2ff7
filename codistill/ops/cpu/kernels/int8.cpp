// To and from a matrix product in int8, with a scale for each row of either operand.

#include <cmath>

#include "vector.h"

// A row that is not finite gets a scale of NaN, so that its products are NaN too.
void quantize(int64_t rows, int64_t width, const float* values, int8_t* levels, float* scales) {
#pragma omp parallel for
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = values + row * width;
    int8_t* to = levels + row * width;
    Vec top = splat(1e-30f), zero_if_finite = {};
    for_vectors(width, [&](int64_t i, int64_t count) {
      Vec x = load(from + i, count);
      top = max(top, max(x, -x));
      zero_if_finite += x * 0;
    });
    scales[row] = largest(top) / 127 + total(zero_if_finite);
    float factor = 1 / scales[row];
#pragma omp simd simdlen(4 * kLanes)
    for (int64_t i = 0; i < width; ++i) to[i] = int32_t(std::rint(from[i] * factor));
  }
}

// Turns the product's int32 sums into floats, in place. The bias may be null.
void dequantize(int64_t rows, int64_t width, float* product, const float* row_scales,
                const float* column_scales, const float* bias) {
#pragma omp parallel for
  for (int64_t row = 0; row < rows; ++row) {
    for_vectors(width, [&](int64_t i, int64_t count) {
      float* at = product + row * width + i;
      Vec sums = __builtin_convertvector((IntVec)load(at, count), Vec);
      Vec scales = load(column_scales + i, count) * row_scales[row];
      store(at, sums * scales + (bias ? load(bias + i, count) : Vec{}), count);
    });
  }
}

extern "C" {
auto quantize_float32 = quantize;
auto dequantize_float32 = dequantize;
}
