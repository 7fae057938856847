// The kernel table that each instruction set provides. Only plain data crosses this boundary: an inline function used
// on both sides could be linked from the copy built with wide vectors, and crash a processor that lacks them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats.h"

namespace baton {

// Raise this with any change to the bits of a result, and run `make golden`. It is part of the numerics id.
constexpr int kKernelVersion = 3;

constexpr int kCacheLineBytes = 64;
constexpr int kMaxLanes = 16;
// A sum along a row is kept as this many partial sums, however wide a vector is. See `RowSum`.
constexpr int kSumLanes = 16;
constexpr int kMaxPassRows = 12;
constexpr int kMaxBlockRows = 96;  // of a GEMM's tile
// A GEMM with few rows prefetches this far ahead of the weights that it reads, summed over its panels.
constexpr int kJustAheadBytes = 4096;
// Attention walks keys in blocks of this many, counted from position 0.
constexpr int kKeyBlock = 128;
// Value loads may run past a head's end by this much. Those lanes are thrown away.
constexpr int kOverreadBytes = 4 * kMaxLanes * sizeof(float);
// What an int8 KV head has for each token, beside its levels. See kv.h.
constexpr int kInt8TokenHeaderBytes = 12;
// The most columns of a recurrent matrix that are worked on at once.
constexpr int kStateStripFloats = 4 * kMaxLanes;

// A `rotated_int8` block is this many values with one scale: a float16 for weights, and two words for inputs.
constexpr int kInt8Block = 32;
constexpr int kInt8WeightBlockBytes = kInt8Block + 2;
constexpr int kInt8InputBlockFloats = kInt8Block / 2 + 2;  // at most: not every set widens them to 16 bits

enum class StateFormat { float32, float16, bfloat16, int8 };
// A GEMM's epilogue can apply only the first three.
enum class Activation { silu, gelu, sigmoid, gelu_erf, relu2, tanh, identity };
// The weight access pattern of a GEMM with few rows; see panel.h. It does not affect results.
enum class Tuning { usual, intel };

// Rows of floats. The stride is in floats.
struct Rows {
    float* data;
    ptrdiff_t stride;
};

// A GEMM tile: some rows times one panel of a packed matrix, or a few rows times several panels.
struct LinearTile {
    Rows input, output, add;  // `add.data` may be null. `input` is in the format's input form
    int rows, depth;
    const WeightFormat& format;
    const void* panel;
    ptrdiff_t panel_bytes;
    const float* bias;      // may be null
    bool gated;             // the panel is a vector of gate columns, then one of up columns
    Activation activation;  // of the gate
    const void* ahead;      // the panel this thread will want next
    int panels = 1;         // at most `Kernels::panels_at_once(rows, format.codes)`
    int panel_step = 0;     // from one of them to the next
    // If not null, each row's LoRA term for those panels in turn, or null for a row without an adapter.
    const float* const* deltas = nullptr;
};

// Quantized weights for consecutive columns of one vector of a panel, with a row for each column.
struct QuantizedColumns {
    const uint8_t* codes;
    const uint8_t* factors[kMaxFactors];
    int depth, first_column, count;
};

// A LoRA adapter's `up` factors for one panel of a GEMM. Its two vectors may belong to different projections.
struct UpPanel {
    const uint16_t* weights;  // float16, [depth][column]
    int depth;
    int starts[2];  // of each vector's inputs, among a row's reduced values
};

// One KV head of one layer of one sequence.
struct PagedHead {
    char* base;  // the head's place in page 0 of the pool
    const int32_t* pages;
    ptrdiff_t page_stride_bytes;
    int page_size, head_dim;
    int rotary_dim;  // MLA: the size of the RoPE key that follows the latent
    bool is_latent;
    StateFormat format;
};

// Consecutive tokens of one sequence, for query heads that share one KV head.
struct AttentionTile {
    PagedHead head;
    Rows queries, rotary_queries, output;  // only a latent head has rotary queries
    int first_position, tokens, query_heads;
    int window;     // how many keys a query sees at most, back from its own
    int first_key;  // the position before which it sees none
    int lookahead;  // how many it sees after its own; 0 if attention is causal
    int end;        // the position after the segment's last token
    float scale;
    const float* sinks;          // a logit for each query head, or null
    const PagedHead* next_head;  // of the tile that this thread will want next
    int next_oldest, next_length;
    float* scratch;  // `attention_scratch_floats` of them, aligned to a cache line
};

// Consecutive tokens of one sequence, for one matrix of recurrent state.
struct RecurrentTile {
    Rows queries, keys, values, output;
    const float *decays, *strengths;  // one for each token
    const float* skip;                // Mamba-2's D, or null for the delta rule
    int tokens, key_dim, value_dim;
    StateFormat format;
    const char* source;  // the matrix before the first token, or null for zeros
    char* target;        // takes the matrix after the last token, and may be `source`
    float* scratch;      // `key_dim * kStateStripFloats` of them
};

struct Kernels {
    const char* name;
    int lanes;      // floats in a vector; a panel is two vectors wide
    int pass_rows;  // of the register tile
    int int8_input_block_bytes;

    int (*panels_at_once)(int rows, Codes);
    void (*linear)(const LinearTile&);
    void (*expand)(const UpPanel&, Rows reduced, int rows, Rows output);
    void (*attend)(const AttentionTile&);
    size_t (*attention_scratch_floats)(int query_rows, const PagedHead&);
    // For MLA, `key` is the RoPE key and `value` the latent.
    void (*store_kv)(const PagedHead&, int position, const float* key, const float* value);
    // The activation of the sum of inputs[tap][i] * weights[tap][i], plus any bias.
    void (*convolve)(const float* const* inputs, Rows weights, const float* bias, Activation, int taps, int width,
                     float* output);
    void (*scan)(const RecurrentTile&);
    void (*widen)(Codes, const uint16_t* source, ptrdiff_t stride, int count, float* output);
    void (*quantize)(InputForm, const float* input, int width, float* output);
    void (*pack_int8)(const float* weights, int depth, void* panel, int column);
    void (*widen_int8)(const void* panel, int column, int depth, float* output);
    void (*pack_quantized)(const WeightFormat&, const QuantizedColumns&, void* panel);  // which starts as zeros
    void (*widen_quantized)(const WeightFormat&, const void* panel, int column, int depth, float* output);
    void (*rms_norm)(const float* input, const float* scale, float epsilon, int width, float* output);
    void (*layer_norm)(const float* input, const float* scale, const float* bias, float epsilon, int width,
                       float* output);
    void (*rotate)(const float* input, const float* angles, int pairs, int head_dim, int width, float* output);
    void (*activate)(Activation, const float* input, int width, float* output);
    void (*clamped_swiglu)(const float* ups, const float* gates, float alpha, float limit, int width, float* output);

    // For sampling and routing. Counts are whole vectors, but for `make_finite`, which pads its row to that with -inf.
    bool (*make_finite)(float* values, int count);  // returns whether all were finite already
    int (*argmax)(const float* values, int count);
    // Writes exp((logit - peak) * scale), or 0 for a logit under `floor`, and returns the sum.
    double (*exponentiate)(const float* logits, int count, float peak, float scale, float floor, float* weights);
    // Zeroes the weights under `floor` and returns the sum of the rest.
    double (*truncate)(float* weights, int count, float floor);
};

}  // namespace baton
