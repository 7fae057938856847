// The layout of a quantized panel: how it is packed, and how its factors and codes are read.
//
// A panel is a row of blocks. A block has each factor as [span][column], and then its codes in slices 16 deep. In a
// slice, a 32-bit lane has four consecutive weights of one column, as a dot product instruction takes them:
//
// - Four vectors have the low 4 bits: of the panel's first vector of columns in each byte's low half, and of its second
//   in the high half. One or two more have all fifth and sixth bits.
// - 8-bit codes take a vector for each half of the columns in turn.
// - FP8 codes, which meet floats, are [depth][column].
#pragma once

#include "panel.h"

namespace baton::BATON_ISA {

constexpr int kSliceDepth = 16, kLaneDepth = 4;
constexpr int kSliceSteps = kSliceDepth / kLaneDepth;
constexpr int kMaxGroups = kBlockDepth / kSmallestGroup;

constexpr int code_bits(Codes codes) { return kCodeBits[int(codes)]; }
constexpr int slice_bytes(Codes codes) { return kSliceDepth * kPanelColumns * code_bits(codes) / 8; }
constexpr int spans_in(int depth, const Factor& factor) { return ((depth - 1) >> factor.span_bits) + 1; }

// Where a step's fifth and sixth bits are, for one half of the columns.
struct HighBits {
    int vector, shift;

    constexpr HighBits(int bits, int step, int half)
        : vector(kSliceSteps + (2 * step + half) * (bits - 4) / 8), shift((2 * step + half) * (bits - 4) % 8) {}
};

// The kernel takes these codes as centred on 0, which halves their sums. See `InputGroup`.
constexpr int centre_of(Codes codes) { return codes == Codes::uint5 ? 16 : codes == Codes::uint6 ? 32 : 0; }

BATON_INLINE Bits load_bits(const char* source) {
    Bits bits;
    __builtin_memcpy(&bits, source, sizeof bits);
    return bits;
}

// The codes of one step of a slice, a byte each, for one half of the columns.
template <int CodeBits>
BATON_INLINE Ints load_codes(const char* slice, int step, int half) {
    if constexpr (CodeBits == 8) return Ints(load_bits(slice + (2 * step + half) * sizeof(Bits)));
    Bits codes = load_bits(slice + step * sizeof(Bits)) >> 4 * half & 0x0f0f0f0f;
    if constexpr (CodeBits == 5 || CodeBits == 6) {
        const HighBits place(CodeBits, step, half);
        const Bits high = load_bits(slice + place.vector * sizeof(Bits));
        codes |= (place.shift < 4 ? high << (4 - place.shift) : high >> (place.shift - 4)) &
                 (CodeBits == 5 ? 0x10101010 : 0x30303030);
    }
    return Ints(codes);
}

template <FactorType Type>
BATON_INLINE Vec load_numbers(const char* source) {
    if constexpr (Type == FactorType::float32) {
        return Vec(load_bits(source));
    } else if constexpr (Type == FactorType::float16) {
        return load(reinterpret_cast<const uint16_t*>(source));
    } else if constexpr (Type == FactorType::bfloat16) {
        uint16_t __attribute__((vector_size(2 * kLanes))) halves;
        __builtin_memcpy(&halves, source, sizeof halves);
        return Vec(__builtin_convertvector(halves, Bits) << 16);
    } else if constexpr (Type == FactorType::e4m3) {
        // In a float's places, the bits have an exponent that is 120 too low.
        return Vec(Bits(widen_bytes(source)) << 20 & 0x87f00000) * 0x1p120f;
    } else if constexpr (Type == FactorType::e8m0) {
        return max(Vec((Bits(widen_bytes(source)) & 0xff) << 23), broadcast(0x1p-127f));
    } else {
        return to_floats(widen_bytes(source));
    }
}

// Calls `body.operator()<type>()`.
BATON_INLINE void with_factor_type(FactorType type, auto body) {
    switch (type) {
        case FactorType::float32:
            return body.template operator()<FactorType::float32>();
        case FactorType::float16:
            return body.template operator()<FactorType::float16>();
        case FactorType::bfloat16:
            return body.template operator()<FactorType::bfloat16>();
        case FactorType::e4m3:
            return body.template operator()<FactorType::e4m3>();
        case FactorType::e8m0:
            return body.template operator()<FactorType::e8m0>();
        case FactorType::int8:
            return body.template operator()<FactorType::int8>();
    }
}

// One block of a panel, with its factors multiplied out: weight = scale * centred level - offset.
class Block {
  public:
    using ByGroup = Vec[kMaxGroups][2];

    ByGroup scales, offsets;
    const char* codes;
    const int depth, groups;
    const int size_bytes;
    bool has_offsets;

    // Works out where a block of this depth has what, so that `read` need not for each of them.
    Block(const WeightFormat& format, int block_depth)
        : depth(block_depth),
          groups(divide_up(depth, format.group)),
          size_bytes(groups * format.group / kSliceDepth * slice_bytes(format.codes) + factors_bytes(format, depth)),
          centre_(centre_of(format.codes)),
          products_{{format.scale}, {format.zero}, {1}} {
        for (int index = 0; index < format.factor_count; index++) {
            const Factor& factor = format.factors[index];
            Product& product = products_[int(factor.role)];
            (1 << factor.span_bits == kBlockDepth ? product.coarse : product.fine) = {codes_offset_bytes_, factor.type};
            if (1 << factor.span_bits < kBlockDepth)
                product.sharing_bits = factor.span_bits - __builtin_ctz(format.group);
            product.is_constant = false;
            codes_offset_bytes_ += factor_bytes(factor, depth);
        }
        has_zeros_ = !products_[int(FactorRole::zero)].is_constant || format.zero != centre_;
        has_offsets = has_zeros_ || !products_[int(FactorRole::offset)].is_constant;
    }

    BATON_INLINE void read(const char* start) {
        const auto& [scale, zero, offset] = products_;
        codes = start + codes_offset_bytes_;
        multiply_out(scale, start, scales);
        if (!offset.is_constant) multiply_out(offset, start, offsets);
        if (!has_zeros_) return;
        ByGroup zeros;
        if (!zero.is_constant) multiply_out(zero, start, zeros);
        const float centre = centre_, constant = zero.constant;
        const bool is_zero_constant = zero.is_constant, is_alone = offset.is_constant;
        for (int g = 0, count = groups; g < count; g++) {
            BATON_UNROLL
            for (int v = 0; v < 2; v++) {
                const Vec shift = scales[g][v] * ((is_zero_constant ? broadcast(constant) : zeros[g][v]) - centre);
                offsets[g][v] = is_alone ? shift : offsets[g][v] + shift;
            }
        }
    }

  private:
    struct Numbers {
        int offset_bytes = -1;  // if there are any
        FactorType type = {};
    };

    // A constant, times a number for the whole block, times one for every 2^`sharing_bits` groups.
    struct Product {
        float constant;
        Numbers coarse = {}, fine = {};
        int sharing_bits = 0;
        bool is_constant = true;
    };

    static int factor_bytes(const Factor& factor, int depth) {
        return spans_in(depth, factor) * kPanelColumns * kFactorBytes[int(factor.type)];
    }

    static int factors_bytes(const WeightFormat& format, int depth) {
        int bytes = 0;
        for (int index = 0; index < format.factor_count; index++) bytes += factor_bytes(format.factors[index], depth);
        return bytes;
    }

    BATON_INLINE void multiply_out(const Product& product, const char* start, ByGroup& result) const {
        const int count = groups, sharing_bits = product.sharing_bits;
        Vec low = broadcast(product.constant), high = low;
        if (product.coarse.offset_bytes >= 0) {
            with_factor_type(product.coarse.type, [&]<FactorType Type>() BATON_INLINE_LAMBDA {
                const char* numbers = start + product.coarse.offset_bytes;
                low *= load_numbers<Type>(numbers),
                    high *= load_numbers<Type>(numbers + kLanes * kFactorBytes[int(Type)]);
            });
        }
        if (product.fine.offset_bytes < 0) {
            for (int g = 0; g < count; g++) result[g][0] = low, result[g][1] = high;
            return;
        }
        with_factor_type(product.fine.type, [&]<FactorType Type>() BATON_INLINE_LAMBDA {
            constexpr int kVectorBytes = kLanes * kFactorBytes[int(Type)];
            const char* numbers = start + product.fine.offset_bytes;
            const auto multiply = [&](int g, const char* own) BATON_INLINE_LAMBDA {
                result[g][0] = low * load_numbers<Type>(own),
                result[g][1] = high * load_numbers<Type>(own + kVectorBytes);
            };
            if (sharing_bits > 0 || count % 8) {
                for (int g = 0; g < count; g++) multiply(g, numbers + (g >> sharing_bits) * 2 * kVectorBytes);
                return;
            }
            for (int first = 0; first < count; first += 8) {
                BATON_UNROLL
                for (int g = 0; g < 8; g++) multiply(first + g, numbers + (first + g) * 2 * kVectorBytes);
            }
        });
    }

    const float centre_;
    Product products_[3];  // by role
    int codes_offset_bytes_ = 0;
    bool has_zeros_;
};

BATON_INLINE void add_bits(char* target, Bits bits) {
    bits |= load_bits(target);
    __builtin_memcpy(target, &bits, sizeof bits);
}

// The inverse of `load_codes`. It only sets bits, since a vector's columns may come in several calls.
template <int CodeBits>
BATON_INLINE void store_codes(char* slice, int step, int half, Bits codes) {
    if constexpr (CodeBits == 8) return add_bits(slice + (2 * step + half) * sizeof(Bits), codes);
    add_bits(slice + step * sizeof(Bits), (codes & 0x0f0f0f0f) << 4 * half);
    if constexpr (CodeBits == 5 || CodeBits == 6) {
        const HighBits place(CodeBits, step, half);
        add_bits(slice + place.vector * sizeof(Bits), (codes >> 4 & (CodeBits == 5 ? 0x01010101 : 0x03030303))
                                                          << place.shift);
    }
}

// Transposes the codes from `first` on, a square of lanes at a time.
template <int CodeBits>
BATON_INLINE void pack_codes(const QuantizedColumns& source, int first, int slices, char* target) {
    constexpr int kSliceBytes = kSliceDepth * kPanelColumns * CodeBits / 8, kSquareSlices = kLanes / kSliceSteps;
    const int half = source.first_column / kLanes, first_lane = source.first_column % kLanes;
    const int count = source.count, depth = source.depth;
    const char* const codes = reinterpret_cast<const char*>(source.codes);
    for (int slice = 0; slice < slices; slice += kSquareSlices, first += sizeof(Vec)) {
        Vec square[kLanes];
        if (count == kLanes && first + int(sizeof(Vec)) <= depth) {
            BATON_UNROLL
            for (int i = 0; i < kLanes; i++) square[i] = Vec(load_bits(codes + ptrdiff_t(i) * depth + first));
        } else {
            Vec padded[kLanes] = {};
            for (int i = 0; i < count && first < depth; i++) {
                __builtin_memcpy(&padded[first_lane + i], codes + ptrdiff_t(i) * depth + first,
                                 lesser(sizeof(Vec), depth - first));
            }
            __builtin_memcpy(square, padded, sizeof square);
        }
        transpose(square);
        BATON_UNROLL
        for (int step = 0; step < kLanes; step++) {
            const int own = slice + step / kSliceSteps;
            if (own < slices)
                store_codes<CodeBits>(target + own * kSliceBytes, step % kSliceSteps, half, Bits(square[step]));
        }
    }
}

// Copies [column][number] to [number][column].
template <int Size>
void pack_numbers(const uint8_t* source, ptrdiff_t stride, int columns, int count, char* target) {
    for (int column = 0; column < columns; column++, source += stride * Size, target += Size) {
        for (int i = 0; i < count; i++) __builtin_memcpy(target + i * kPanelColumns * Size, source + i * Size, Size);
    }
}

// Calls `body.operator()<bits>()`.
BATON_INLINE void with_code_bits(Codes codes, auto body) {
    switch (code_bits(codes)) {
        case 4:
            return body.template operator()<4>();
        case 5:
            return body.template operator()<5>();
        case 6:
            return body.template operator()<6>();
        default:
            return body.template operator()<8>();
    }
}

inline void pack_quantized(const WeightFormat& format, const QuantizedColumns& source, void* panel) {
    const int depth = source.depth, column = source.first_column;
    char* target = static_cast<char*>(panel);
    for (int first = 0; first < depth; first += kBlockDepth) {
        const int block_depth = lesser(kBlockDepth, depth - first);
        for (int index = 0; index < format.factor_count; index++) {
            const Factor factor = format.factors[index];
            const int size = kFactorBytes[int(factor.type)], spans = spans_in(block_depth, factor);
            const auto pack = size == 1 ? pack_numbers<1> : size == 2 ? pack_numbers<2> : pack_numbers<4>;
            pack(source.factors[index] + (first >> factor.span_bits) * size, spans_in(depth, factor), source.count,
                 spans, target + column * size);
            target += spans * kPanelColumns * size;
        }
        const int slices = round_up(block_depth, format.group) / kSliceDepth;
        if (format.codes == Codes::fp8) {
            pack_numbers<1>(source.codes + first, depth, source.count, block_depth, target + column);
        } else {
            with_code_bits(format.codes, [&]<int CodeBits>() { pack_codes<CodeBits>(source, first, slices, target); });
        }
        target += slices * slice_bytes(format.codes);
    }
}

inline void widen_quantized(const WeightFormat& format, const void* panel, int column, int depth, float* output) {
    const int half = column / kLanes, lane = column % kLanes;
    const bool has_table = format.codes == Codes::table || format.codes == Codes::small_table;
    const char* start = static_cast<const char*>(panel);
    for (int first = 0; first < depth; first += kBlockDepth) {
        Block block(format, lesser(kBlockDepth, depth - first));
        block.read(start);
        float* values = output + first;
        if (format.codes == Codes::fp8) {
            for (int k = 0; k < block.depth; k++) {
                values[k] = load_numbers<FactorType::e4m3>(block.codes + k * kPanelColumns + half * kLanes)[lane];
            }
        } else {
            with_code_bits(format.codes, [&]<int CodeBits>() BATON_INLINE_LAMBDA {
                for (int k = 0; k < block.depth; k++) {
                    const char* slice = block.codes + k / kSliceDepth * slice_bytes(format.codes);
                    const int32_t four = load_codes<CodeBits>(slice, k / kLaneDepth % kSliceSteps, half)[lane];
                    const int8_t code = four >> 8 * (k % kLaneDepth);
                    values[k] = has_table ? format.levels[code] : code - centre_of(format.codes);
                }
            });
        }
        for (int k = 0, g = 0; k < block.depth; g++) {
            const float scale = block.scales[g][half][lane],
                        offset = block.has_offsets ? block.offsets[g][half][lane] : 0;
            for (const int end = lesser(block.depth, k + format.group); k < end; k++)
                values[k] = values[k] * scale - offset;
        }
        start += block.size_bytes;
    }
}

}  // namespace baton::BATON_ISA
