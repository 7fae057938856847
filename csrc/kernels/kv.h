// Writes a token's keys and values into the pool. baton/layout says what a head holds.
#pragma once

#include "hadamard.h"

namespace baton::BATON_ISA {

constexpr int key_dim(const PagedHead& head) { return head.head_dim + head.rotary_dim; }

// A few dimensions of a key are far larger than the rest, and would leave those few levels. So its largest numbers have
// 16 bits: the low byte in its place, and the high one here.
constexpr int kKeyOutliers = 4;
struct KeyOutliers {
    uint8_t dimensions[kKeyOutliers];
    int8_t high_bytes[kKeyOutliers];
};

// An int8 head starts with a float16 scale for each token's key, then one for each value, and then the keys' outliers.
constexpr int header_bytes(const PagedHead& head) {
    return head.format == StateFormat::int8 ? head.page_size * kInt8TokenHeaderBytes : 0;
}

static_assert(kInt8TokenHeaderBytes == 2 * sizeof(uint16_t) + sizeof(KeyOutliers));

template <class Stored>
Stored* page_keys(const PagedHead& head, int page_index) {
    return reinterpret_cast<Stored*>(head.base + head.pages[page_index] * head.page_stride_bytes + header_bytes(head));
}

inline uint16_t* page_scales(const PagedHead& head, int page_index) {
    return reinterpret_cast<uint16_t*>(page_keys<char>(head, page_index) - header_bytes(head));
}

inline KeyOutliers* page_outliers(const PagedHead& head, int page_index) {
    return reinterpret_cast<KeyOutliers*>(page_scales(head, page_index) + 2 * head.page_size);
}

// The numbers from `first` on. A whole block gets the orthonormal Hadamard transform, which is its own inverse.
BATON_INLINE void load_rotated(const float* source, int first, int count, Vec (&x)[kBlockVectors]) {
    BATON_UNROLL
    for (int v = 0; v < kBlockVectors; v++) {
        const int start = first + v * kLanes;
        x[v] = start < count ? load_first(source + start, count - start) : Vec{};
    }
    if (first + kInt8Block > count) return;
    hadamard(x);
    BATON_UNROLL
    for (Vec& each : x) each *= 0.176776695f;  // 1 / sqrt(32)
}

inline void rotate_blocks(float* numbers, int count) {
    for (int first = 0; first + kInt8Block <= count; first += kInt8Block) {
        Vec x[kBlockVectors];
        load_rotated(numbers, first, count, x);
        __builtin_memcpy(numbers + first, x, sizeof x);
    }
}

// Stores a scale, and returns it as it will be read.
inline Vec store_scale(float scale, uint16_t& target) {
    uint16_t halves[kLanes];
    store(halves, min(max(broadcast(scale), broadcast(0x1p-24f)), broadcast(65504)));
    target = halves[0];
    return load(halves);
}

inline void store_levels(Vec x, int count, int8_t* target, ptrdiff_t stride) {
    int8_t levels[kLanes];
    store(levels, nearest_whole(clamp(x, 127)));
    for (int i = 0; i < lesser(kLanes, count); i++) target[i * stride] = levels[i];
}

inline void store_int8_value(const float* value, int count, int8_t* target, uint16_t& stored_scale) {
    Vec x[kBlockVectors], peak{};
    for (int first = 0; first < count; first += kInt8Block) {
        load_rotated(value, first, count, x);
        for (const Vec each : x) peak = max(max(each, -each), peak);
    }
    const Vec scale = store_scale(max_lanes(peak) / 127, stored_scale);
    for (int first = 0; first < count; first += kInt8Block) {
        load_rotated(value, first, count, x);
        for (int v = 0, start = first; v < kBlockVectors && start < count; v++, start += kLanes) {
            store_levels(x[v] / scale, count - start, target + start, 1);
        }
    }
}

inline void store_int8_key(const float* key, int count, int8_t* target, ptrdiff_t stride, uint16_t& stored_scale,
                           KeyOutliers& outliers) {
    // The outliers and then the largest of the rest, by an insertion sort.
    float sizes[kKeyOutliers + 1] = {};
    int dimensions[kKeyOutliers + 1] = {};
    for (int d = 0; d < count; d++) {
        const float size = __builtin_fabsf(key[d]);
        int place = kKeyOutliers;
        if (!(size > sizes[place])) continue;
        for (; place > 0 && size > sizes[place - 1]; place--)
            sizes[place] = sizes[place - 1], dimensions[place] = dimensions[place - 1];
        sizes[place] = size, dimensions[place] = d;
    }
    constexpr float kTopLevel = 127 * 256;
    const float of_rest = sizes[kKeyOutliers] / 127, of_largest = sizes[0] / kTopLevel;
    const Vec scale = store_scale(of_rest > of_largest ? of_rest : of_largest, stored_scale);
    for (int d = 0; d < count; d += kLanes) {
        store_levels(load_first(key + d, count - d) / scale, count - d, target + d * stride, stride);
    }
    outliers = {};
    for (int i = 0; i < kKeyOutliers && sizes[i] > 0; i++) {
        const int d = dimensions[i], level = nearest_whole(clamp(key[d] / scale, kTopLevel))[0];
        target[d * stride] = int8_t(level);
        outliers.dimensions[i] = d, outliers.high_bytes[i] = (level - int8_t(level)) / 256;
    }
}

// Completes a key whose low bytes have been widened.
BATON_INLINE void add_outliers(const KeyOutliers& outliers, float scale, int count, float* key, ptrdiff_t stride) {
    BATON_UNROLL
    for (int i = 0; i < kKeyOutliers; i++) {
        key[lesser(outliers.dimensions[i], count - 1) * stride] += outliers.high_bytes[i] * 256 * scale;
    }
}

template <class Stored>
BATON_INLINE void store_rounded(const float* source, int count, Stored* target, ptrdiff_t stride) {
    constexpr float kLimit = sizeof(Stored) == 2 ? 65504 : kLargestFloat;
    for (int first = 0; first < count; first += kLanes) {
        Stored rounded[kLanes];
        store(rounded, clamp(load_first(source + first, count - first), kLimit));
        for (int i = 0; i < lesser(kLanes, count - first); i++) target[(first + i) * stride] = rounded[i];
    }
}

template <class Stored>
void store_kv_as(const PagedHead& head, int position, const float* key, const float* value) {
    const int slot = position % head.page_size, page_size = head.page_size, head_dim = head.head_dim;
    Stored* page = page_keys<Stored>(head, position / page_size);
    Stored* values = page + (head.is_latent ? slot * key_dim(head) : (page_size + slot) * head_dim);
    Stored* keys = head.is_latent ? values + head_dim : page + slot;
    const int count = head.is_latent ? head.rotary_dim : head_dim, stride = head.is_latent ? 1 : page_size;
    if constexpr (sizeof(Stored) == 1) {
        uint16_t* scales = page_scales(head, position / page_size);
        store_int8_key(key, count, keys, stride, scales[slot], page_outliers(head, position / page_size)[slot]);
        store_int8_value(value, head_dim, values, scales[page_size + slot]);
    } else {
        store_rounded(key, count, keys, stride);
        store_rounded(value, head_dim, values, 1);
    }
}

inline void store_kv(const PagedHead& head, int position, const float* key, const float* value) {
    if (head.format == StateFormat::int8) return store_kv_as<int8_t>(head, position, key, value);
    (head.format == StateFormat::float16 ? store_kv_as<uint16_t> : store_kv_as<float>)(head, position, key, value);
}

}  // namespace baton::BATON_ISA
