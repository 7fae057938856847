// Paged attention with an online softmax, for MHA, GQA and MLA. `Stored` is float, or uint16_t for float16. A
// block of int8 keys and values is first widened to floats.
//
// A query's result is batch-invariant: key blocks start at fixed positions, and a masked key gets a weight of exactly 0
// on a finite value, which changes no sum.
#pragma once

#include "kv.h"
#include "multiply.h"

namespace baton::BATON_ISA {

constexpr int kWidestTile = 4;  // vectors
constexpr int kScoreStride = kKeyBlock + kMaxLanes;
constexpr int kKeysPerFetch = 16;  // in a page of the usual size, their values of one dimension share a cache line
static_assert(kKeyBlock % (kWidestTile * kLanes) == 0 && kKeyBlock % kSumLanes == 0);

// A few rows take more vectors at once, or there would be too few sums to hide the latency of fma.
constexpr int tile_width(int height) { return 2 * height <= kPassRows ? kWidestTile : 2; }
constexpr int head_stride(int head_dim) { return round_up(head_dim, kWidestTile * kLanes); }

inline size_t attention_scratch_floats(int query_rows, const PagedHead& head) {
    const size_t stride = head_stride(key_dim(head));
    const size_t widened_values = head.format == StateFormat::int8 ? stride * (kKeyBlock + 1) : 0;
    return kPassRows * kScoreStride + stride * kKeyBlock + query_rows * (2 * stride + kLanes + kSumLanes) +
           widened_values;
}

inline void copy_scaled(const float* source, float scale, int count, float* target) {
    for (int d = 0; d < count; d += kLanes)
        store_first(target + d, load_first(source + d, count - d) * scale, count - d);
}

// The state of one tile. Its rows are the query heads of its first token, then of its second, and so on.
template <class Stored>
class Attention {
  public:
    explicit Attention(const AttentionTile& tile)
        : tile_(tile),
          head_(tile.head),
          rows_(tile.tokens * tile.query_heads),
          key_dim_(key_dim(head_)),
          stride_(head_stride(key_dim_)),
          oldest_(greater(tile.first_key, tile.first_position + 1 - tile.window)),
          length_(lesser(tile.first_position + tile.tokens + tile.lookahead, tile.end)),
          scores_(tile.scratch),
          gathered_keys_(scores_ + kPassRows * kScoreStride),
          queries_(gathered_keys_ + stride_ * kKeyBlock),
          outputs_(queries_ + rows_ * stride_),
          peaks_(outputs_ + rows_ * stride_),
          totals_(reinterpret_cast<RowSum*>(peaks_ + rows_ * kLanes)),
          widened_values_(reinterpret_cast<float*>(totals_ + rows_)) {}

    void run() {
        start_rows();
        const int passes = divide_up(rows_, kPassRows);
        for (block_start_ = oldest_ / kKeyBlock * kKeyBlock; block_start_ < length_; block_start_ += kKeyBlock) {
            head_.format == StateFormat::int8 ? widen_block() : locate_block();
            for (int pass = 0; pass < passes; pass++) {
                const int first = rows_ * pass / passes, end = rows_ * (pass + 1) / passes;
                const int keys = lesser(kKeyBlock, keys_through(end - 1));
                if (keys <= 0) continue;
                with_height(end - first, [&]<int Height>() {
                    pass == 0 ? score<Height, true>(first, keys) : score<Height, false>(first, keys);
                    mask(first, Height, keys);
                    weigh<Height>(first, keys);
                    pass == passes - 1 ? mix_values<Height, true>(first, keys) : mix_values<Height, false>(first, keys);
                });
            }
        }
        finish_rows();
    }

  private:
    // Tokens of the block that share a page.
    struct Run {
        const Stored* values;
        const Stored* ahead;  // the next block's keys, to prefetch
        int tokens;
    };

    // From the block's first key to the last that the row sees.
    int keys_through(int row) const {
        return lesser(tile_.first_position + row / tile_.query_heads + 1 + tile_.lookahead, tile_.end) - block_start_;
    }

    // The block's keys that lie behind the row's window.
    int keys_behind(int row) const {
        return greater(tile_.first_position + row / tile_.query_heads + 1 - tile_.window, oldest_) - block_start_;
    }

    float* head_of(Rows rows, int row, int width) const {
        return rows.data + row / tile_.query_heads * rows.stride + row % tile_.query_heads * width;
    }

    void start_rows() {
        const int head_dim = head_.head_dim, rotary_dim = head_.rotary_dim;
        for (int row = 0; row < rows_; row++) {
            float* query = queries_ + row * stride_;
            copy_scaled(head_of(tile_.queries, row, head_dim), tile_.scale, head_dim, query);
            if (head_.is_latent) {
                copy_scaled(head_of(tile_.rotary_queries, row, rotary_dim), tile_.scale, rotary_dim, query + head_dim);
            }
            if (head_.format == StateFormat::int8 && head_.is_latent) rotate_blocks(query, head_dim);
            for (int d = 0; d < stride_; d += kLanes) store(outputs_ + row * stride_ + d, Vec{});
            // A sink is a first key that has no value.
            store(peaks_ + row * kLanes,
                  broadcast(tile_.sinks ? tile_.sinks[row % tile_.query_heads] : -kLargestFloat));
            totals_[row] = {};
            if (tile_.sinks) totals_[row].parts[0][0] = 1;
        }
    }

    void finish_rows() {
        for (int row = 0; row < rows_; row++) {
            const float scale = 1 / totals_[row].total();
            if (head_.format == StateFormat::int8) rotate_blocks(outputs_ + row * stride_, head_.head_dim);
            copy_scaled(outputs_ + row * stride_, scale, head_.head_dim, head_of(tile_.output, row, head_.head_dim));
        }
    }

    // Finds the block's keys and values. Keys are copied only if a vector of them does not lie in one piece.
    void locate_block() {
        const int page_size = head_.page_size;
        const bool in_place = page_size % kLanes == 0 && !head_.is_latent;
        skipped_ = greater(0, oldest_ - block_start_);
        count_ = lesser(kKeyBlock, length_ - block_start_);
        key_stride_ = in_place ? page_size : kLanes;
        Run* run = runs_;
        for (int done = skipped_; done < count_; done += run++->tokens) {
            const int position = block_start_ + done, slot = position % page_size;
            const Stored* keys = page_keys<Stored>(head_, position / page_size);
            *run = {keys + (head_.is_latent ? slot : page_size + slot) * key_dim_,
                    page_after(position) + slot * key_dim_, lesser(page_size - slot, count_ - done)};
            if (in_place) {
                for (int t = -(done % kLanes); t < run->tokens; t += kLanes)
                    key_vectors_[(done + t) / kLanes] = keys + slot + t;
            } else if (!head_.is_latent) {
                gather_keys(keys + slot, done, run->tokens);
            }
        }
        if (head_.is_latent) gather_latents();
        // Scores outside the tile's keys are masked, so any readable memory will do for them.
        for (int v = 0; v < kKeyBlock / kLanes; v++) {
            if (!in_place) {
                key_vectors_[v] = gathered(v * kLanes);
            } else if (v < skipped_ / kLanes || v * kLanes >= count_) {
                key_vectors_[v] = key_vectors_[skipped_ / kLanes];
            }
        }
    }

    // `locate_block` for int8: makes one run of float values, and float keys where they would be gathered.
    void widen_block() {
        if constexpr (sizeof(Stored) == sizeof(float)) {
            const int page_size = head_.page_size, head_dim = head_.head_dim;
            skipped_ = greater(0, oldest_ - block_start_);
            count_ = lesser(kKeyBlock, length_ - block_start_);
            key_stride_ = kLanes;
            runs_[0] = {widened_values_, widened_values_, count_ - skipped_};
            for (int done = skipped_, tokens; done < count_; done += tokens) {
                const int position = block_start_ + done, slot = position % page_size;
                tokens = lesser(lesser(page_size - slot, count_ - done), kLanes - done % kLanes);
                const int8_t* page = page_keys<int8_t>(head_, position / page_size);
                const uint16_t* scales = page_scales(head_, position / page_size) + slot;
                const int row_bytes = head_.is_latent ? key_dim_ : 2 * head_dim;
                const char* ahead = reinterpret_cast<const char*>(page_after(position)) + slot * row_bytes;
                for (int b = 0; slot == 0 && b < header_bytes(head_); b += kCacheLineBytes)
                    __builtin_prefetch(ahead - header_bytes(head_) + b);
                const KeyOutliers* outliers = page_outliers(head_, position / page_size) + slot;
                const Vec key_scales = load(scales), value_scales = load(scales + page_size);
                for (int t = 0; t < tokens; t++) {
                    for (int b = 0; b < row_bytes; b += kCacheLineBytes) __builtin_prefetch(ahead + t * row_bytes + b);
                    const int8_t* levels = page + ((head_.is_latent ? 0 : page_size) + slot + t) * key_dim_;
                    float* values = widened_values_ + (done + t - skipped_) * key_dim_;
                    widen_row(levels, value_scales[t], head_dim, values);
                    widen_row(levels + head_dim, key_scales[t], head_.rotary_dim, values + head_dim);
                    if (head_.is_latent)
                        add_outliers(outliers[t], key_scales[t], head_.rotary_dim, values + head_dim, 1);
                }
                if (head_.is_latent) continue;
                float* keys = gathered(done);
                for (int d = 0; d < head_dim; d++) {
                    store_first(keys + d * kLanes, to_floats(widen_bytes(page + d * page_size + slot)) * key_scales,
                                tokens);
                }
                for (int t = 0; t < tokens; t++) add_outliers(outliers[t], key_scales[t], head_dim, keys + t, kLanes);
            }
            if (head_.is_latent) gather_latents();
            for (int v = 0; v < kKeyBlock / kLanes; v++) key_vectors_[v] = gathered(v * kLanes);
        }
    }

    // It writes whole vectors.
    static BATON_INLINE void widen_row(const int8_t* levels, float scale, int count, float* target) {
        for (int d = 0; d < count; d += kLanes) store(target + d, to_floats(widen_bytes(levels + d)) * scale);
    }

    // The page a block further on. After the last block comes the next tile's first.
    const Stored* page_after(int position) const {
        const int beyond = position + kKeyBlock - length_;
        if (beyond < 0) return page_keys<Stored>(head_, (position + kKeyBlock) / head_.page_size);
        const int next_position = lesser(tile_.next_oldest + beyond, tile_.next_length - 1);
        return page_keys<Stored>(*tile_.next_head, next_position / head_.page_size);
    }

    // Where a key of the block is copied to. Its values lie a vector apart.
    Stored* gathered(int key) const {
        return reinterpret_cast<Stored*>(gathered_keys_) + key / kLanes * kLanes * stride_ + key % kLanes;
    }

    void gather_keys(const Stored* keys, int first_key, int count) {
        const ptrdiff_t page_size = head_.page_size, depth = key_dim_;
        for (int t = 0; t < count; t++) {
            Stored* target = gathered(first_key + t);
            for (int d = 0; d < depth; d++) target[d * kLanes] = keys[d * page_size + t];
        }
    }

    // In MLA the keys are the stored latent rows, so they are transposed one square of vectors at a time.
    void gather_latents() {
        const Stored* keys[kKeyBlock];
        int found = 0;
        while (found < skipped_) keys[found++] = runs_[0].values;  // whose scores are masked
        for (const Run* run = runs_; found < count_; run++) {
            for (int t = 0; t < run->tokens; t++) keys[found++] = run->values + t * key_dim_;
        }
        while (found % kLanes != 0) keys[found++] = keys[0];
        for (int first = 0; first < found; first += kLanes) {
            Stored* target = gathered(first);
            for (int d = 0; d < key_dim_; d += kLanes) {
                Vec square[kLanes];
                BATON_UNROLL
                for (int i = 0; i < kLanes; i++) square[i] = load(keys[first + i] + d);
                transpose(square);
                BATON_UNROLL
                for (int i = 0; i < kLanes; i++) store(target + (d + i) * kLanes, square[i]);
            }
        }
    }

    // The first pass also prefetches the block's values.
    template <int Height, bool Fetches>
    __attribute__((noinline)) void score(int first_row, int keys) {
        constexpr int kWidth = tile_width(Height);
        const ptrdiff_t key_stride = key_stride_, keys_to_values = head_.is_latent ? 0 : key_dim_ * head_.page_size;
        for (int first = skipped_ / (kWidth * kLanes) * (kWidth * kLanes); first < keys; first += kWidth * kLanes) {
            Vec sums[Height][kWidth] = {};
            const Stored* sources[kWidth];
            BATON_UNROLL
            for (int v = 0; v < kWidth; v++) sources[v] = key_vectors_[first / kLanes + v];
            const Rows queries{queries_ + first_row * stride_, stride_};
            multiply_add(sums, queries, key_dim_, [&](int v) BATON_INLINE_LAMBDA {
                if (Fetches && v * kLanes % kKeysPerFetch == 0) __builtin_prefetch(sources[v] + keys_to_values);
                const Vec keys = load(sources[v]);
                sources[v] += key_stride;
                return keys;
            });
            float* scores = scores_ + first;
            BATON_UNROLL
            for (int r = 0; r < Height; r++) {
                BATON_UNROLL
                for (int v = 0; v < kWidth; v++) store(scores + r * kScoreStride + v * kLanes, sums[r][v]);
            }
        }
    }

    // Applies the causal and sliding-window masks.
    void mask(int first_row, int height, int keys) {
        const bool has_future = keys_through(first_row) < round_up(keys, kLanes);
        if (!has_future && keys_behind(first_row + height - 1) <= 0) return;
        for (int r = 0; r < height; r++) {
            const int through = keys_through(first_row + r), behind = lesser(keys, keys_behind(first_row + r));
            float* scores = scores_ + r * kScoreStride;
            for (int k = greater(through, 0) / kLanes * kLanes; k < keys; k += kLanes) {
                store(scores + k, first_lanes_or(load(scores + k), through - k, -kInfinity));
            }
            for (int k = 0; k < behind; k += kLanes) {
                store(scores + k, lane_indices() < broadcast(behind - k) ? broadcast(-kInfinity) : load(scores + k));
            }
        }
    }

    // Online softmax: converts scores to weights relative to each row's running maximum, and records the factor that
    // rescales its earlier sums. Rows are interleaved to hide latency.
    template <int Height>
    __attribute__((noinline)) void weigh(int first_row, int keys) {
        float *const scores = scores_, *const kept_peaks = peaks_ + first_row * kLanes;
        RowSum* const totals = totals_ + first_row;
        Vec peaks[Height], weights[Height];
        BATON_UNROLL
        for (int r = 0; r < Height; r++) peaks[r] = load(kept_peaks + r * kLanes);
        for (int k = 0; k < keys; k += kLanes) {
            BATON_UNROLL
            for (int r = 0; r < Height; r++) peaks[r] = max(load(scores + r * kScoreStride + k), peaks[r]);
        }
        BATON_UNROLL
        for (int r = 0; r < Height; r++) {
            peaks[r] = broadcast(max_lanes(peaks[r]));
            weights[r] = load(kept_peaks + r * kLanes) - peaks[r];
            store(kept_peaks + r * kLanes, peaks[r]);
        }
        exp_nonpositive(weights);
        BATON_UNROLL
        for (int r = 0; r < Height; r++) {
            shrink_[r] = weights[r];
            BATON_UNROLL
            for (Vec& part : totals[r].parts) part *= weights[r];
        }
        for (int k = 0; k < keys; k += kLanes) {
            BATON_UNROLL
            for (int r = 0; r < Height; r++)
                weights[r] = load(scores + r * kScoreStride + k) - load(kept_peaks + r * kLanes);
            exp_nonpositive(weights);
            BATON_UNROLL
            for (int r = 0; r < Height; r++) {
                store(scores + r * kScoreStride + k, weights[r]);
                totals[r].at(k) += weights[r];
            }
        }
    }

    // The last pass also prefetches the next block's keys, in order and at an even rate.
    template <int Height, bool Fetches>
    __attribute__((noinline)) void mix_values(int first_row, int keys) {
        constexpr int kWidth = tile_width(Height);
        const ptrdiff_t head_dim = head_.head_dim, stride = stride_, value_stride = key_dim_;
        for (int first = 0; first < head_dim; first += kWidth * kLanes) {
            float* outputs = outputs_ + first_row * stride + first;
            Vec sums[Height][kWidth];
            BATON_UNROLL
            for (int r = 0; r < Height; r++) {
                BATON_UNROLL
                for (int v = 0; v < kWidth; v++) sums[r][v] = load(outputs + r * stride + v * kLanes) * shrink_[r];
            }
            const Run* run = runs_;
            for (int done = skipped_; done < keys; done += run++->tokens) {
                const Stored *values = run->values + first, *ahead = run->ahead + first * run->tokens;
                const int tokens = lesser(run->tokens, keys - done);
                multiply_add(sums, {scores_ + done, kScoreStride}, tokens, [&](int v) BATON_INLINE_LAMBDA {
                    if (Fetches && v * kLanes * sizeof(Stored) % kCacheLineBytes == 0)
                        __builtin_prefetch(ahead + v * kLanes);
                    const Vec right = load(values + v * kLanes);
                    if (v == kWidth - 1) values += value_stride, ahead += kWidth * kLanes;
                    return right;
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
    const int rows_, key_dim_, stride_;
    const int oldest_, length_;  // the tile reads key positions [oldest_, length_)
    float *const scores_, *const gathered_keys_, *const queries_, *const outputs_;
    float* const peaks_;    // a vector for each row
    RowSum* const totals_;  // of each row's weights
    float* const widened_values_;

    int block_start_, key_stride_;
    int skipped_, count_;  // the block's keys before `oldest_`, which may have no page, and before `length_`
    const Stored* key_vectors_[kKeyBlock / kLanes];
    Run runs_[kKeyBlock];
    Vec shrink_[kPassRows];
};

inline void attend(const AttentionTile& tile) {
    if (tile.head.format == StateFormat::float16) {
        Attention<uint16_t>(tile).run();
    } else {
        Attention<float>(tile).run();
    }
}

}  // namespace baton::BATON_ISA
