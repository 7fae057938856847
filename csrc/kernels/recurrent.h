// Recurrent layers' kernels: the short convolution, the delta rule and Mamba-2's scan. They go token by token, in
// prefill too, since a chunked form's bits would depend on where its chunks start.
#pragma once

#include "multiply.h"
#include "rowwise.h"

namespace baton::BATON_ISA {

inline void convolve(const float* const* inputs, Rows weights, const float* bias, Activation activation, int taps,
                     int width, float* output) {
    for (int i = 0; i < width; i += kLanes) {
        Vec sum{};
        for (int tap = 0; tap < taps; tap++) {
            const Vec weight = load_first(weights.data + tap * weights.stride + i, width - i);
            sum = fma(load_first(inputs[tap] + i, width - i), weight, sum);
        }
        if (bias) sum += load_first(bias + i, width - i);
        store_first(output + i, activate_any(activation, sum), width - i);
    }
}

// A state matrix's columns are independent, so each strip of them runs through all tokens while it is in the L1 cache.
// The strip holds floats that `Format` stores exactly, so saving and resuming changes nothing.
template <StateFormat Format>
class Recurrence {
  public:
    explicit Recurrence(const RecurrentTile& tile) : tile_(tile) {}

    void run() {
        for (first_column_ = 0; first_column_ < tile_.value_dim; first_column_ += kWidth * kLanes) {
            for_each_vector([&](float* kept, ptrdiff_t offset_bytes, int count) {
                store(kept, tile_.source && count > 0 ? read(tile_.source + offset_bytes, count) : Vec{});
            });
            for (int token = 0; token < tile_.tokens; token++) tile_.skip ? scan_step(token) : delta_step(token);
            for_each_vector([&](float* kept, ptrdiff_t offset_bytes, int count) {
                if (count > 0) write(tile_.target + offset_bytes, load(kept), count);
            });
        }
    }

  private:
    static constexpr int kWidth = kStateStripFloats / kMaxLanes;  // vectors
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

    static float* row_of(Rows rows, int token) { return rows.data + token * rows.stride; }

    BATON_INLINE void load_values(int token, Vec (&values)[kWidth]) const {
        const float* source = row_of(tile_.values, token) + first_column_;
        const int columns = tile_.value_dim - first_column_;
        BATON_UNROLL
        for (int v = 0; v < kWidth; v++) {
            values[v] = v * kLanes < columns ? load_first(source + v * kLanes, columns - v * kLanes) : Vec{};
        }
    }

    // Decays the strip, adds the key times `changes` to it, and stores `finish(v, the query times the strip)`.
    template <class Finish>
    BATON_INLINE void update_and_read(int token, const Vec (&changes)[kWidth], Finish finish) const {
        const float decay = tile_.decays[token], *next_key = row_of(tile_.keys, token);
        float *kept = tile_.scratch, *output = row_of(tile_.output, token) + first_column_;
        Vec share{}, answers[1][kWidth] = {};
        multiply_add(answers, {row_of(tile_.queries, token), 0}, tile_.key_dim, [&](int v) BATON_INLINE_LAMBDA {
            if (v == 0) share = broadcast(*next_key++);
            const Vec changed = round(fma(share, changes[v], load(kept) * decay));
            store(kept, changed);
            kept += kLanes;
            return changed;
        });
        const int columns = tile_.value_dim - first_column_;
        BATON_UNROLL
        for (int v = 0; v < kWidth; v++) {
            if (v * kLanes < columns) store_first(output + v * kLanes, finish(v, answers[0][v]), columns - v * kLanes);
        }
    }

    void scan_step(int token) const {
        Vec values[kWidth], changes[kWidth];
        load_values(token, values);
        BATON_UNROLL
        for (int v = 0; v < kWidth; v++) changes[v] = values[v] * tile_.strengths[token];
        update_and_read(token, changes,
                        [&](int v, Vec answer) { return fma(values[v], broadcast(*tile_.skip), answer); });
    }

    void delta_step(int token) const {
        const int key_dim = tile_.key_dim;
        float *const query = row_of(tile_.queries, token), *const key = row_of(tile_.keys, token);
        // Scaling the sums is cheaper than scaling the query and the key.
        const float query_scale = 1 / __builtin_sqrtf((sum_of_squares(query, key_dim) + 1e-6f) * key_dim);
        const float key_scale = 1 / __builtin_sqrtf(sum_of_squares(key, key_dim) + 1e-6f);
        const float decay = tile_.decays[token], strength = tile_.strengths[token];

        Vec recalled[1][kWidth] = {}, changes[kWidth];
        float* kept = tile_.scratch;
        multiply_add(recalled, {key, 0}, key_dim, [&](int) BATON_INLINE_LAMBDA {
            kept += kLanes;
            return load(kept - kLanes);
        });
        load_values(token, changes);
        BATON_UNROLL
        for (int v = 0; v < kWidth; v++) {
            changes[v] = (changes[v] - recalled[0][v] * (decay * key_scale)) * (strength * key_scale);
        }
        update_and_read(token, changes, [&](int, Vec answer) { return answer * query_scale; });
    }

    const RecurrentTile& tile_;
    int first_column_;
};

inline void scan(const RecurrentTile& tile) {
    if (tile.format == StateFormat::float32) return Recurrence<StateFormat::float32>(tile).run();
    if (tile.format == StateFormat::float16) return Recurrence<StateFormat::float16>(tile).run();
    Recurrence<StateFormat::bfloat16>(tile).run();
}

}  // namespace baton::BATON_ISA
