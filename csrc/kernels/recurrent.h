// Gated DeltaNet kernels: the short convolution and the delta rule. Both go token by token, in prefill too.
#pragma once

#include "multiply.h"
#include "rowwise.h"

namespace baton::BATON_ISA {

inline void convolve(const float* const* inputs, Rows weights, int taps, int width, float* output) {
    for (int i = 0; i < width; i += kLanes) {
        Vec sum{};
        for (int tap = 0; tap < taps; tap++) {
            const Vec weight = load_first(weights.data + tap * weights.stride + i, width - i);
            sum = fma(load_first(inputs[tap] + i, width - i), weight, sum);
        }
        store_first(output + i, activate(Activation::silu, sum), width - i);
    }
}

// A state matrix's columns are independent, so each strip of them runs through all tokens while it is in the L1 cache.
// The strip holds floats that `Format` stores exactly, so saving and resuming changes nothing.
template <StateFormat Format>
class DeltaRule {
  public:
    explicit DeltaRule(const DeltaTile& tile) : tile_(tile) {}

    void run() {
        for (first_column_ = 0; first_column_ < tile_.value_dim; first_column_ += kWidth * kLanes) {
            for_each_vector([&](float* kept, ptrdiff_t offset_bytes, int count) {
                store(kept, tile_.source && count > 0 ? read(tile_.source + offset_bytes, count) : Vec{});
            });
            for (int token = 0; token < tile_.tokens; token++) advance(token);
            for_each_vector([&](float* kept, ptrdiff_t offset_bytes, int count) {
                if (count > 0) write(tile_.target + offset_bytes, load(kept), count);
            });
        }
    }

  private:
    static constexpr int kWidth = kDeltaStripFloats / kMaxLanes;  // vectors
    static constexpr int kValueBytes = Format == StateFormat::float32 ? 4 : 2;
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

    static BATON_INLINE Vec round(Vec x) {
        if constexpr (Format == StateFormat::float16) {
            uint16_t halves[kLanes];
            store(halves, clamp(x, 65504));
            return load(halves);
        } else if constexpr (Format == StateFormat::bfloat16) {
            const Bits bits = Bits(clamp(x, 0x1.fep127f));
            return Vec((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);  // ties go to even
        } else {
            return x;
        }
    }

    // A copy of a fixed size is one instruction.
    static BATON_INLINE void copy(void* target, const void* source, int count) {
        if (count >= kLanes) {
            __builtin_memcpy(target, source, kLanes * kValueBytes);
        } else {
            __builtin_memcpy(target, source, count * kValueBytes);
        }
    }

    static BATON_INLINE Vec read(const char* source, int count) {
        if constexpr (Format == StateFormat::float32) return load_first(reinterpret_cast<const float*>(source), count);
        Halves halves{};
        copy(&halves, source, count);
        if constexpr (Format == StateFormat::float16) return load(reinterpret_cast<const uint16_t*>(&halves));
        return Vec(__builtin_convertvector(halves, Bits) << 16);
    }

    static BATON_INLINE void write(char* target, Vec x, int count) {
        if constexpr (Format == StateFormat::float32) return store_first(reinterpret_cast<float*>(target), x, count);
        Halves halves = __builtin_convertvector(Bits(x) >> 16, Halves);
        if constexpr (Format == StateFormat::float16) store(reinterpret_cast<uint16_t*>(&halves), x);
        copy(target, &halves, count);
    }

    // Calls `body(its place in the strip, its place in a stored matrix, the columns from there on)`.
    template <class Body>
    BATON_INLINE void for_each_vector(Body body) const {
        for (ptrdiff_t k = 0; k < tile_.key_dim; k++) {
            BATON_UNROLL
            for (int v = 0; v < kWidth; v++) {
                const int column = first_column_ + v * kLanes;
                body(tile_.scratch + (k * kWidth + v) * kLanes, (k * tile_.value_dim + column) * kValueBytes,
                     tile_.value_dim - column);
            }
        }
    }

    void advance(int token) const {
        const int key_dim = tile_.key_dim, columns = tile_.value_dim - first_column_;
        float* const query = tile_.queries.data + token * tile_.queries.stride;
        float* const key = tile_.keys.data + token * tile_.keys.stride;
        const float* values = tile_.values.data + token * tile_.values.stride + first_column_;
        float* output = tile_.output.data + token * tile_.output.stride + first_column_;
        // Scaling the sums is cheaper than scaling the query and the key.
        const float query_scale = 1 / __builtin_sqrtf((sum_of_squares(query, key_dim) + 1e-6f) * key_dim);
        const float key_scale = 1 / __builtin_sqrtf(sum_of_squares(key, key_dim) + 1e-6f);
        const float decay = tile_.decays[token], strength = tile_.strengths[token];

        Vec recalled[1][kWidth] = {}, changes[kWidth], answers[1][kWidth] = {};
        float* kept = tile_.scratch;
        multiply_add(recalled, {key, 0}, key_dim, [&](int) BATON_INLINE_LAMBDA {
            kept += kLanes;
            return load(kept - kLanes);
        });
        BATON_UNROLL
        for (int v = 0; v < kWidth; v++) {
            const Vec value = v * kLanes < columns ? load_first(values + v * kLanes, columns - v * kLanes) : Vec{};
            changes[v] = (value - recalled[0][v] * (decay * key_scale)) * (strength * key_scale);
        }
        kept = tile_.scratch;
        const float* next_key = key;
        Vec share{};
        multiply_add(answers, {query, 0}, key_dim, [&](int v) BATON_INLINE_LAMBDA {
            if (v == 0) share = broadcast(*next_key++);
            const Vec changed = round(fma(share, changes[v], load(kept) * decay));
            store(kept, changed);
            kept += kLanes;
            return changed;
        });
        BATON_UNROLL
        for (int v = 0; v < kWidth; v++) {
            if (v * kLanes < columns)
                store_first(output + v * kLanes, answers[0][v] * query_scale, columns - v * kLanes);
        }
    }

    const DeltaTile& tile_;
    int first_column_;
};

inline void apply_delta_rule(const DeltaTile& tile) {
    if (tile.format == StateFormat::float32) return DeltaRule<StateFormat::float32>(tile).run();
    if (tile.format == StateFormat::float16) return DeltaRule<StateFormat::float16>(tile).run();
    DeltaRule<StateFormat::bfloat16>(tile).run();
}

}  // namespace baton::BATON_ISA
