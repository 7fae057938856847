#pragma once

#include <cstdint>
#include <cstring>
#include <span>

namespace baton {

// Gives each `bits`-wide field a byte: of each `run` of bytes, all lowest fields, then all next ones.
inline void split_bytes(std::span<const uint8_t> packed, int bits, size_t run, uint8_t* fields) {
    using Words = uint64_t __attribute__((vector_size(16)));
    const uint8_t mask = (1 << bits) - 1;
    const size_t whole = run / sizeof(Words) * sizeof(Words);
    for (size_t first = 0; first < packed.size(); first += run) {
        for (int shift = 0; shift < 8; shift += bits, fields += run) {
            for (size_t i = 0; i < whole; i += sizeof(Words)) {
                Words words;
                std::memcpy(&words, &packed[first + i], sizeof words);
                words = words >> shift & mask * 0x0101010101010101u;
                std::memcpy(fields + i, &words, sizeof words);
            }
            for (size_t i = whole; i < run; i++) fields[i] = packed[first + i] >> shift & mask;
        }
    }
}

}  // namespace baton
