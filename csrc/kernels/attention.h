// Causal attention over pages, with a running softmax. `Stored` is float, or uint16_t for float16.
//
// A query's bits do not depend on its tile: blocks of keys start at fixed positions, and a key that lies in
// its future gets a weight of exactly 0 on a finite value, which leaves every sum as it was.
#pragma once

#include "multiply.h"

namespace baton::BATON_ISA {

constexpr int kWidestTile = 4;  // vectors
constexpr int kScoreStride = kKeyBlock + kMaxLanes;
static_assert(kKeyBlock % (kWidestTile * kLanes) == 0);

// A few rows take more vectors at once, or there would be too few sums to hide the latency of fma.
constexpr int tile_width(int height) { return 3 * height <= kPassRows ? kWidestTile : 2; }
constexpr int head_stride(int head_dim) { return round_up(head_dim, kWidestTile * kLanes); }

inline size_t attention_scratch_floats(int query_rows, int head_dim) {
    return kPassRows * kScoreStride + size_t(head_dim) * kKeyBlock +
           size_t(query_rows) * (2 * head_stride(head_dim) + 2 * kLanes);
}

template <class Stored>
Stored* page_keys(const PagedHead& head, int page_index) {
    return reinterpret_cast<Stored*>(head.base + head.pages[page_index] * head.page_stride_bytes);
}

template <class Stored>
void store_kv_as(const PagedHead& head, int position, const float* key, const float* value) {
    constexpr float kLimit = sizeof(Stored) == 2 ? 65504 : kLargestFloat;
    const int slot = position % head.page_size, page_size = head.page_size, head_dim = head.head_dim;
    Stored* keys = page_keys<Stored>(head, position / page_size);
    Stored* values = keys + (page_size + slot) * head_dim;
    for (int first = 0; first < head_dim; first += kLanes) {
        const int count = lesser(kLanes, head_dim - first);
        Stored rounded_key[kLanes], rounded_value[kLanes];
        store(rounded_key, clamp(load_first(key + first, count), kLimit));
        store(rounded_value, clamp(load_first(value + first, count), kLimit));
        for (int i = 0; i < count; i++) {
            keys[(first + i) * page_size + slot] = rounded_key[i];
            values[first + i] = rounded_value[i];
        }
    }
}

inline void store_kv(const PagedHead& head, int position, const float* key, const float* value) {
    (head.is_float16 ? store_kv_as<uint16_t> : store_kv_as<float>)(head, position, key, value);
}

// The state of one tile. Its rows are the query heads of its first token, then of its second, and so on.
template <class Stored>
class Attention {
  public:
    explicit Attention(const AttentionTile& tile)
        : tile_(tile),
          head_(tile.head),
          rows_(tile.tokens * tile.group),
          stride_(head_stride(head_.head_dim)),
          length_(tile.first_position + tile.tokens),
          scores_(tile.scratch),
          gathered_keys_(scores_ + kPassRows * kScoreStride),
          queries_(gathered_keys_ + head_.head_dim * kKeyBlock),
          outputs_(queries_ + rows_ * stride_),
          peaks_(outputs_ + rows_ * stride_),
          totals_(peaks_ + rows_ * kLanes) {}

    void run() {
        start_rows();
        const int passes = divide_up(rows_, kPassRows);
        for (block_start_ = 0; block_start_ < length_; block_start_ += kKeyBlock) {
            locate_block();
            for (int pass = 0; pass < passes; pass++) {
                const int first = rows_ * pass / passes, end = rows_ * (pass + 1) / passes;
                const int keys = visible_keys(end - 1);
                if (keys <= 0) continue;
                with_height(end - first, [&]<int Height>() {
                    score<Height>(first, keys);
                    weigh(first, Height, keys);
                    mix_values<Height>(first, keys);
                });
            }
        }
        finish_rows();
    }

  private:
    // Tokens of the block that share a page.
    struct Run {
        const Stored* values;
        const Stored* ahead;  // keys of the next block, to fetch meanwhile
        int tokens;
    };

    int visible_keys(int row) const {
        return lesser(kKeyBlock, tile_.first_position + row / tile_.group + 1 - block_start_);
    }

    float* head_of(Rows rows, int row) const {
        return rows.data + row / tile_.group * rows.stride + row % tile_.group * head_.head_dim;
    }

    void start_rows() {
        const float scale = 1 / __builtin_sqrtf(head_.head_dim);
        for (int row = 0; row < rows_; row++) {
            const float* query = head_of(tile_.queries, row);
            for (int d = 0; d < head_.head_dim; d++) queries_[row * stride_ + d] = query[d] * scale;
            for (int d = 0; d < stride_; d += kLanes) store(outputs_ + row * stride_ + d, Vec{});
            store(peaks_ + row * kLanes, broadcast(-kLargestFloat));
            store(totals_ + row * kLanes, Vec{});
        }
    }

    void finish_rows() {
        for (int row = 0; row < rows_; row++) {
            const float scale = 1 / sum_lanes(load(totals_ + row * kLanes));
            float* output = head_of(tile_.output, row);
            for (int d = 0; d < head_.head_dim; d++) output[d] = outputs_[row * stride_ + d] * scale;
        }
    }

    // Finds the block's keys and values. Keys are copied only if a vector of them could span two pages.
    void locate_block() {
        const int page_size = head_.page_size, head_dim = head_.head_dim;
        const int count = lesser(kKeyBlock, length_ - block_start_);
        const bool in_place = page_size % kLanes == 0;
        Stored* gathered = reinterpret_cast<Stored*>(gathered_keys_);
        key_stride_ = in_place ? page_size : kKeyBlock;
        Run* run = runs_;
        for (int done = 0; done < count; done += run++->tokens) {
            const int position = block_start_ + done, slot = position % page_size;
            const Stored* keys = page_keys<Stored>(head_, position / page_size);
            // After the last block comes the next tile's first.
            const int beyond = position + kKeyBlock - length_;
            const Stored* later =
                beyond < 0 ? page_keys<Stored>(head_, (position + kKeyBlock) / page_size)
                           : page_keys<Stored>(*tile_.next_head, lesser(beyond, tile_.next_length - 1) / page_size);
            *run = {keys + (page_size + slot) * head_dim, later + slot * head_dim,
                    lesser(page_size - slot, count - done)};
            if (in_place) {
                for (int t = 0; t < run->tokens; t += kLanes) key_vectors_[(done + t) / kLanes] = keys + slot + t;
                continue;
            }
            for (int d = 0; d < head_dim; d++) {
                for (int t = 0; t < run->tokens; t++)
                    gathered[d * kKeyBlock + done + t] = keys[d * page_size + slot + t];
            }
        }
        // Scores past the last key are masked, so any readable memory will do for them.
        for (int v = in_place ? divide_up(count, kLanes) : 0; v < kKeyBlock / kLanes; v++) {
            key_vectors_[v] = in_place ? key_vectors_[0] : gathered + v * kLanes;
        }
    }

    template <int Height>
    __attribute__((noinline)) void score(int first_row, int keys) {
        constexpr int kWidth = tile_width(Height);
        const ptrdiff_t key_stride = key_stride_, keys_to_values = head_.head_dim * head_.page_size;
        for (int first = 0; first < keys; first += kWidth * kLanes) {
            Vec sums[Height][kWidth] = {};
            const Stored* sources[kWidth];
            BATON_UNROLL
            for (int v = 0; v < kWidth; v++) sources[v] = key_vectors_[first / kLanes + v];
            const Rows queries{queries_ + first_row * stride_, stride_};
            multiply_add(sums, queries, head_.head_dim, [&](Vec(&right)[kWidth]) BATON_INLINE_LAMBDA {
                BATON_UNROLL
                for (int v = 0; v < kWidth; v++) {
                    __builtin_prefetch(sources[v] + keys_to_values);
                    right[v] = load(sources[v]);
                    sources[v] += key_stride;
                }
            });
            float* scores = scores_ + first;
            BATON_UNROLL
            for (int r = 0; r < Height; r++) {
                BATON_UNROLL
                for (int v = 0; v < kWidth; v++) store(scores + r * kScoreStride + v * kLanes, sums[r][v]);
            }
        }
    }

    // Turns scores into weights relative to each row's peak so far, and notes how much its past must shrink.
    void weigh(int first_row, int height, int keys) {
        for (int r = 0; r < height; r++) {
            const int row = first_row + r, visible = visible_keys(row);
            float* scores = scores_ + r * kScoreStride;
            for (int k = visible > 0 ? visible / kLanes * kLanes : 0; k < keys; k += kLanes) {
                store(scores + k, first_lanes_or(load(scores + k), visible - k, -kInfinity));
            }
            const Vec old_peak = load(peaks_ + row * kLanes);
            Vec peak = old_peak;
            for (int k = 0; k < keys; k += kLanes) peak = max(load(scores + k), peak);
            peak = broadcast(max_lanes(peak));
            store(peaks_ + row * kLanes, peak);
            shrink_[r] = exp_nonpositive(old_peak - peak);
        }
        for (int r = 0; r < height; r++) {
            const int row = first_row + r;
            float* scores = scores_ + r * kScoreStride;
            const Vec peak = load(peaks_ + row * kLanes);
            Vec total = load(totals_ + row * kLanes) * shrink_[r];
            for (int k = 0; k < keys; k += kLanes) {
                const Vec weight = exp_nonpositive(load(scores + k) - peak);
                store(scores + k, weight);
                total += weight;
            }
            store(totals_ + row * kLanes, total);
        }
    }

    template <int Height>
    __attribute__((noinline)) void mix_values(int first_row, int keys) {
        constexpr int kWidth = tile_width(Height);
        const ptrdiff_t head_dim = head_.head_dim, stride = stride_;
        for (int first = 0; first < head_dim; first += kWidth * kLanes) {
            float* outputs = outputs_ + first_row * stride + first;
            Vec sums[Height][kWidth];
            BATON_UNROLL
            for (int r = 0; r < Height; r++) {
                BATON_UNROLL
                for (int v = 0; v < kWidth; v++) sums[r][v] = load(outputs + r * stride + v * kLanes) * shrink_[r];
            }
            const Run* run = runs_;
            for (int done = 0; done < keys; done += run++->tokens) {
                const Stored *values = run->values + first, *ahead = run->ahead + first;
                const int tokens = lesser(run->tokens, keys - done);
                multiply_add(sums, {scores_ + done, kScoreStride}, tokens,
                             [&](Vec(&right)[kWidth]) BATON_INLINE_LAMBDA {
                                 BATON_UNROLL
                                 for (int v = 0; v < kWidth; v++) {
                                     if (v * kLanes * sizeof(Stored) % kCacheLineBytes == 0)
                                         __builtin_prefetch(ahead + v * kLanes);
                                     right[v] = load(values + v * kLanes);
                                 }
                                 values += head_dim;
                                 ahead += head_dim;
                             });
            }
            BATON_UNROLL
            for (int r = 0; r < Height; r++) {
                BATON_UNROLL
                for (int v = 0; v < kWidth; v++) store(outputs + r * stride + v * kLanes, sums[r][v]);
            }
        }
    }

    const AttentionTile& tile_;
    const PagedHead& head_;
    const int rows_, stride_, length_;
    float *const scores_, *const gathered_keys_, *const queries_, *const outputs_;
    float *const peaks_, *const totals_;  // a vector for each row

    int block_start_, key_stride_;
    const Stored* key_vectors_[kKeyBlock / kLanes];
    Run runs_[kKeyBlock];
    Vec shrink_[kPassRows];
};

inline void attend(const AttentionTile& tile) {
    if (tile.head.is_float16) {
        Attention<uint16_t>(tile).run();
    } else {
        Attention<float>(tile).run();
    }
}

}  // namespace baton::BATON_ISA
