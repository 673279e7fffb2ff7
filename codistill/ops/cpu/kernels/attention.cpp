// Attention over unpadded sequences, with rotary positions, windows and dropout.
//
// A thread takes one head of one sequence at a time, and its queries a block at a time. So the
// weights never leave the cache, and the backward pass computes them again.

#include <cmath>
#include <vector>

#include "matrix.h"

// `_Arguments` in models/cpu_attention.py.
template <typename T>
struct Arguments {
  int64_t sequences, max_length, heads, size;
  int64_t window, query_count;
  int64_t query_stride, key_stride;  // Between rows of [heads, size]. Values have the keys'.
  T *query, *key, *value, *context;  // In the backward pass, `context` holds its gradient.
  T *d_query, *d_key, *d_value;      // Null in the forward pass.
  const int32_t* cu_seqlens;
  const int64_t* tokens;   // Each query's token, or null if every token has a query.
  const float* freqs_cis;  // Null, or [max_length, (cosines, sines), size / 2].
  const uint8_t* mask;     // Null, or [heads, length, length] for each sequence in turn.
  float keep_factor;
};

namespace {

constexpr int64_t kBlock = 64;

template <typename T>
class Head {
 public:
  explicit Head(const Arguments<T>& given) : in(given) { std::fill_n(kept[0], longest, 1); }

  void run(int64_t sequence, int64_t head, const uint8_t* masks) {
    start = in.cu_seqlens[sequence], length = in.cu_seqlens[sequence + 1] - start;
    offset = head * in.size, mask = masks ? masks + head * length * length : nullptr;
    find_queries();
    load_keys();
    for (size_t first = 0; first < queries.size(); first += kBlock) {
      block = &queries[first], count = std::min<int64_t>(kBlock, queries.size() - first);
      weigh();
      in.d_key ? backward() : forward();
    }
    for (int64_t n = 0; in.d_key && n < length; ++n) {
      turn(key_row(in.d_key, n), d_keys[n], n, 1, /*direction=*/-1);
      convert(d_values[n], in.size, key_row(in.d_value, n));
    }
  }

 private:
  struct Query {
    int64_t row, position;
  };

  const Arguments<T>& in;
  const int64_t size = padded(in.size), longest = padded(in.max_length);
  const float scale = 1 / std::sqrt(float(in.size));
  // Of the sequence.
  int64_t start, length, offset;
  const uint8_t* mask;
  std::vector<Query> queries;
  Buffer keys{longest, size}, values{longest, size}, d_keys{longest, size}, d_values{longest, size};
  Buffer keys_t{size, longest}, values_t{size, longest};
  // Of the block, which sees `span` keys from `first_key`.
  const Query* block;
  int64_t count, first_key, span;
  Buffer scaled{kBlock, size}, context{kBlock, size};
  Buffer weights{kBlock, longest}, d_scores{kBlock, longest}, kept{1, longest};

  T* key_row(T* all, int64_t n) { return all + (start + n) * in.key_stride + offset; }
  T* query_row(T* all, int64_t n) { return all + block[n].row * in.query_stride + offset; }
  T* context_row(int64_t n) { return in.context + block[n].row * in.heads * in.size + offset; }

  // Copies a query or a key, times `factor`. Each half of it turns with the other.
  template <typename To, typename From>
  void turn(To* to, const From* from, int64_t position, float factor, float direction = 1) {
    if (!in.freqs_cis) {
      return for_vectors(in.size, [=](int64_t i, int64_t count) {
        store(to + i, load(from + i, count) * factor, count);
      });
    }
    const int64_t half = in.size / 2;
    const float* angles = in.freqs_cis + position * in.size;
    for_vectors(half, [=](int64_t i, int64_t count) {
      Vec cos = load(angles + i, count) * factor;
      Vec sin = load(angles + half + i, count) * factor * direction;
      Vec first = load(from + i, count), second = load(from + half + i, count);
      store(to + i, first * cos - second * sin, count);
      store(to + half + i, second * cos + first * sin, count);
    });
  }

  void find_queries() {
    queries.clear();
    if (!in.query_count) return;  // An empty `tokens` is null too.
    for (int64_t n = 0; !in.tokens && n < length; ++n) queries.push_back({start + n, n});
    for (int64_t row = 0; in.tokens && row < in.query_count; ++row) {
      int64_t position = in.tokens[row] - start;
      if (0 <= position && position < length) queries.push_back({row, position});
    }
  }

  void load_keys() {
    for (int64_t n = 0; n < length; ++n) {
      turn(keys[n], key_row(in.key, n), n, 1);
      convert(key_row(in.value, n), in.size, values[n]);
    }
    keys.clear(length, padded(length)), values.clear(length, padded(length));
    transpose(keys_t, keys, padded(length), size);
    if (in.d_key) {
      transpose(values_t, values, padded(length), size);
      d_keys.clear(0, padded(length)), d_values.clear(0, padded(length));
    }
  }

  // The block's attention weights, before dropout.
  void weigh() {
    int64_t lowest = length, highest = 0;
    for (int64_t n = 0; n < count; ++n) {
      turn(scaled[n], query_row(in.query, n), block[n].position, scale);
      lowest = std::min(lowest, block[n].position), highest = std::max(highest, block[n].position);
    }
    first_key = std::max<int64_t>(0, lowest - in.window) / kLanes * kLanes;
    span = padded(std::min(length, highest + in.window + 1)) - first_key;
    multiply(weights, scaled, keys_t.from(0, first_key), count, size, span);
    for (int64_t n = 0; n < count; ++n) {
      float* row = weights[n];
      int64_t begin = std::max<int64_t>(0, block[n].position - in.window) - first_key;
      int64_t end = std::min(length, block[n].position + in.window + 1) - first_key;
      std::fill(row, row + begin, kFloor), std::fill(row + end, row + span, kFloor);
      Vec tops = load(row), sums = {};
      for (int64_t i = kLanes; i < span; i += kLanes) tops = max(tops, load(row + i));
      float top = largest(tops);
      for (int64_t i = 0; i < span; i += kLanes) {
        store(row + i, exp(load(row + i) - top));
        sums += load(row + i);
      }
      float share = 1 / total(sums);
      for (int64_t i = 0; i < span; i += kLanes) store(row + i, load(row + i) * share);
    }
  }

  // What dropout multiplies query n's weights by. Past the sequence's end, the weights are zero.
  const float* dropout_factors(int64_t n) {
    if (!mask) return kept[0];
    const uint8_t* from = mask + block[n].position * length + first_key;
    float *to = kept[0], factor = in.keep_factor;
    int64_t real = std::min(span, length - first_key);
#pragma omp simd simdlen(4 * kLanes)
    for (int64_t i = 0; i < real; ++i) to[i] = from[i] * factor;
    return to;
  }

  void forward() {
    for (int64_t n = 0; mask && n < count; ++n) {
      const float* factors = dropout_factors(n);
      for (int64_t i = 0; i < span; i += kLanes)
        store(weights[n] + i, load(weights[n] + i) * load(factors + i));
    }
    multiply(context, weights, values.from(first_key, 0), count, span, size);
    for (int64_t n = 0; n < count; ++n) convert(context[n], in.size, context_row(n));
  }

  void backward() {
    for (int64_t n = 0; n < count; ++n) convert(context_row(n), in.size, context[n]);
    multiply(d_scores, context, values_t.from(0, first_key), count, in.size, span);
    for (int64_t n = 0; n < count; ++n) {
      const float* factors = dropout_factors(n);
      auto dropped = [&](const float* row, int64_t i) { return load(row + i) * load(factors + i); };
      float *weight = weights[n], *d_score = d_scores[n];
      Vec sums = {};
      for (int64_t i = 0; i < span; i += kLanes) sums += load(weight + i) * dropped(d_score, i);
      float mean = total(sums);
      for (int64_t i = 0; i < span; i += kLanes) {
        store(d_score + i, load(weight + i) * (dropped(d_score, i) - mean));
        store(weight + i, dropped(weight, i));
      }
    }
    multiply(d_values.from(first_key, 0), weights.transposed(), context, span, count, size, true);
    multiply(d_keys.from(first_key, 0), d_scores.transposed(), scaled, span, count, size, true);
    Matrix d_scaled = context;  // Its memory is free by now.
    multiply(d_scaled, d_scores, keys.from(first_key, 0), count, span, size);
    for (int64_t n = 0; n < count; ++n)
      turn(query_row(in.d_query, n), d_scaled[n], block[n].position, scale, /*direction=*/-1);
  }
};

// The forward pass, or given room for gradients, the backward pass.
template <typename T>
void attend(const Arguments<T>* in) {
  std::vector<const uint8_t*> masks{in->mask};
  for (int64_t n = 0; n < in->sequences; ++n) {
    int64_t length = in->cu_seqlens[n + 1] - in->cu_seqlens[n];
    masks.push_back(in->mask ? masks.back() + in->heads * length * length : nullptr);
  }
#pragma omp parallel
  {
    Head<T> head(*in);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < in->sequences * in->heads; ++task)
      head.run(task / in->heads, task % in->heads, masks[task / in->heads]);
  }
}

}  // namespace

EXPORT(attention, attend)
