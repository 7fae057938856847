// What each instruction set provides. Only plain data crosses this line: an inline function used on both
// sides could be linked from the copy built with wide vectors, and crash a processor that lacks them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace baton {

// Raise this with any change to the bits of a result. It is part of the numerics id.
constexpr int kKernelVersion = 1;

constexpr int kCacheLineBytes = 64;
constexpr int kMaxLanes = 16;
constexpr int kMaxPassRows = 12;
// Attention walks keys in blocks of this many, counted from position 0.
constexpr int kKeyBlock = 128;
// Value loads may run past a head's end by this much. Those lanes are thrown away.
constexpr int kOverreadBytes = 4 * kMaxLanes * sizeof(float);

// An int8 block is this many values with one scale: a float16 for weights, and two words for inputs.
constexpr int kInt8Block = 32;
constexpr int kInt8WeightBlockBytes = kInt8Block + 2;
constexpr int kInt8InputBlockFloats = kInt8Block / 4 + 2;

enum class WeightFormat { bfloat16, float16, int8 };

// Rows of floats. The stride is in floats.
struct Rows {
    float* data;
    ptrdiff_t stride;
};

// Some rows times one panel of a packed matrix.
struct LinearTile {
    Rows input, output, add;  // `add.data` may be null. For int8, `input` is as `quantize` leaves it
    int rows, depth;
    WeightFormat format;
    const void* panel;
    const float* bias;  // may be null
    bool gated;         // the panel is a vector of gate columns, then one of up columns
    const void* ahead;  // the panel this thread will want next
};

// One KV head of one layer of one sequence.
struct PagedHead {
    char* base;  // the head's place in page 0 of the pool
    const int32_t* pages;
    ptrdiff_t page_stride_bytes;
    int page_size, head_dim;
    bool is_float16;
};

// Consecutive tokens of one sequence, for the query heads that share one KV head.
struct AttentionTile {
    PagedHead head;
    Rows queries, output;
    int first_position, tokens, group;
    const PagedHead* next_head;  // of the tile that this thread will want next
    int next_length;
    float* scratch;  // `attention_scratch_floats` of them, aligned to a cache line
};

struct Kernels {
    const char* name;
    int lanes;      // floats in a vector; a panel is two vectors wide
    int pass_rows;  // of the register tile

    void (*linear)(const LinearTile&);
    void (*attend)(const AttentionTile&);
    size_t (*attention_scratch_floats)(int query_rows, int head_dim);
    void (*store_kv)(const PagedHead&, int position, const float* key, const float* value);
    void (*widen)(WeightFormat, const uint16_t* source, ptrdiff_t stride, int count, float* output);
    void (*quantize)(const float* input, int width, float* output);
    void (*pack_int8)(const float* weights, int depth, void* panel, int column);
    void (*widen_int8)(const void* panel, int column, int depth, float* output);
    void (*rms_norm)(const float* input, const float* scale, float epsilon, int width, float* output);
    void (*rotate)(const float* input, const float* angles, int head_dim, int width, float* output);

    // For sampling. Counts are whole vectors, but for `make_finite`, which pads its row to that with -inf.
    void (*make_finite)(float* values, int count);
    int (*argmax)(const float* values, int count);
    // Writes exp((logit - peak) * scale), or 0 for a logit under `floor`, and returns the sum.
    double (*exponentiate)(const float* logits, int count, float peak, float scale, float floor, float* weights);
    // Zeroes the weights under `floor` and returns the sum of the rest.
    double (*truncate)(float* weights, int count, float floor);
};

}  // namespace baton
