// A head's losses and their gradient. Each row of logits stays in cache for all of its passes.

#include <omp.h>

#include <cmath>
#include <vector>

#include "vector.h"

namespace {

// Copies the logits to `row` with the bias added, if there is one, and returns the largest.
template <typename T>
float add_bias(float* row, const T* logits, const float* bias, int64_t classes) {
  Vec top = splat(kFloor);
  for_vectors(classes, [&](int64_t i, int64_t count) {
    Vec values = load(logits + i, count) + (bias ? load(bias + i, count) : Vec{});
    store(row + i, max(splat(kFloor), values), count);
    top = max(top, load(row + i, count, kFloor));
  });
  return largest(top);
}

// Replaces `own` by `weight` times its softmax, and returns the log of the softmax's denominator.
float softmax(float* own, float top, int64_t classes, float weight) {
  Vec sum = {};
  for_vectors(classes, [&](int64_t i, int64_t count) {
    Vec values = exp(load(own + i, count, kFloor) - top);
    store(own + i, values, count);
    sum += values;
  });
  float factor = weight / total(sum);
  for_vectors(classes, [&](int64_t i, int64_t count) {
    store(own + i, load(own + i, count) * factor, count);
  });
  return std::log(total(sum));
}

// The same, but it also adds `kl_weight` times the gradient of the KL, which it leaves in `kl`.
// A target that is not finite teaches nothing if it `may_break`. The target is overwritten.
float softmax_and_kl(float* own, float top, int64_t classes, float weight, float* target,
                     float target_top, float kl_weight, bool reverse, bool may_break, float& kl) {
  Vec own_sums = {}, target_sums = {}, gaps = {};
  for_vectors(classes, [&](int64_t i, int64_t count) {
    Vec ours = load(own + i, count, kFloor) - top;
    Vec theirs = load(target + i, count, kFloor) - target_top;
    Vec p = exp(ours), q = exp(theirs), gap = (reverse ? p : q) * (ours - theirs);
    store(own + i, p, count);
    store(target + i, reverse ? gap : q, count);
    own_sums += p, target_sums += q, gaps += gap;
  });
  float own_sum = total(own_sums), target_sum = total(target_sums);
  float mean_gap = total(gaps) / (reverse ? own_sum : target_sum);
  kl = (mean_gap - std::log(own_sum / target_sum)) * (reverse ? 1 : -1);
  // The gradient is p (gap - mean gap) in the reverse direction, and p - q in the forward one.
  float own_factor = (weight + kl_weight * (reverse ? -mean_gap : 1)) / own_sum;
  float target_factor = reverse ? kl_weight / own_sum : -kl_weight / target_sum;
  if (may_break && std::isnan(target_sum)) {
    std::fill_n(target, classes, 0);
    kl = 0, own_factor = weight / own_sum, target_factor = 0;
  }
  for_vectors(classes, [&](int64_t i, int64_t count) {
    Vec gradient = load(own + i, count) * own_factor + load(target + i, count) * target_factor;
    store(own + i, gradient, count);
  });
  return std::log(own_sum);
}

// Replaces `logits`, [rows, stride], by the gradient of the two weighted losses, and adds its rows
// to the thread's row of `d_bias`. Each row of `losses` gets the cross-entropy and the KL. The
// biases and `targets` may be null.
template <typename T>
void head_loss(int64_t rows, int64_t classes, float* losses, float* d_bias,
               T* logits, int64_t stride, const float* bias, const int64_t* labels, float weight,
               const T* targets, int64_t target_stride, const float* target_bias,
               float kl_weight, int64_t reverse, int64_t may_break) {
#pragma omp parallel
  {
    std::vector<float> room(2 * classes);
    float *own = room.data(), *target = own + classes;
    float* sums = d_bias + omp_get_thread_num() * classes;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < rows; ++row) {
      T* stored = logits + row * stride;
      float top = add_bias(own, stored, bias, classes);
      float score = own[labels[row]] - top, kl = 0, log_sum;
      if (targets) {
        float target_top = add_bias(target, targets + row * target_stride, target_bias, classes);
        log_sum = softmax_and_kl(own, top, classes, weight, target, target_top, kl_weight, reverse,
                                 may_break, kl);
      } else {
        log_sum = softmax(own, top, classes, weight);
      }
      own[labels[row]] -= weight;
      for_vectors(classes, [=](int64_t i, int64_t count) {
        Vec gradient = load(own + i, count);
        store(stored + i, gradient, count);
        store(sums + i, load(sums + i, count) + gradient, count);
      });
      losses[2 * row] = log_sum - score, losses[2 * row + 1] = kl;
    }
  }
}

}  // namespace

EXPORT(head_loss, head_loss)
