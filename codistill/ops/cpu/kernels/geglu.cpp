// gelu(x) × gate, and its gradients, in one pass each.

#include "vector.h"

namespace {

constexpr int64_t kTask = 1 << 14;

struct Normal {
  Vec density, below;
};

// The standard normal distribution. Its tail is formula 26.2.17 of Abramowitz and Stegun, which
// is within 7.5e-8.
Normal normal(Vec x) {
  Vec density = exp(-0.5f * x * x) * 0.39894228f;
  Vec t = 1 / (1 + 0.2316419f * max(x, -x)), series = splat(1.330274429f);
  for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = series * t + term;
  Vec tail = density * series * t;
  return {density, x < 0 ? tail : 1 - tail};
}

template <typename Body>
void in_parallel(int64_t size, Body body) {
#pragma omp parallel for if (size > kTask)
  for (int64_t first = 0; first < size; first += kTask)
    for_vectors(std::min(kTask, size - first), [=](int64_t i, int64_t n) { body(first + i, n); });
}

template <typename T>
void forward(int64_t size, const T* x, const T* gate, T* result) {
  in_parallel(size, [=](int64_t i, int64_t count) {
    Vec input = load(x + i, count);
    store(result + i, input * normal(input).below * load(gate + i, count), count);
  });
}

template <typename T>
void backward(int64_t size, const T* x, const T* gate, const T* upstream, T* d_x, T* d_gate) {
  in_parallel(size, [=](int64_t i, int64_t count) {
    Vec input = load(x + i, count), d_result = load(upstream + i, count);
    auto [density, below] = normal(input);
    store(d_x + i, d_result * load(gate + i, count) * (below + input * density), count);
    store(d_gate + i, d_result * input * below, count);
  });
}

}  // namespace

EXPORT(geglu, forward)
EXPORT(geglu_backward, backward)
