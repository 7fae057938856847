// One thread's worth of the two things that bound a step. limits.py builds this for the machine and times it.
#include <stddef.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float Vec __attribute__((vector_size(LANES * sizeof(float))));

// Somewhere for results to go, or the compiler would drop the work.
volatile float kept;

// Returns the bytes read. Several distant places at once keep more loads in flight than one does.
double read_bytes(const char* memory, size_t size_bytes) {
    enum { kPlaces = 4, kAheadBytes = 1024 };
    const size_t part_bytes = size_bytes / kPlaces / sizeof(Vec) * sizeof(Vec);
    Vec total = {0};
    for (const char* first = memory; first < memory + part_bytes; first += sizeof(Vec)) {
        Vec sum = {0};
        for (int place = 0; place < kPlaces; place++) {
            __builtin_prefetch(first + place * part_bytes + kAheadBytes);
            sum += *(const Vec*)(first + place * part_bytes);
        }
        total += sum;
    }
    for (int lane = 0; lane < LANES; lane++) kept = total[lane];
    return part_bytes * kPlaces;
}

// Returns the operations done, two for each multiply-add. There are enough sums to hide an instruction's latency.
double multiply_add(size_t rounds) {
    enum { kSums = LANES == 8 ? 12 : 16 };
    const float factor = kept * 0 + 0.75f;
    Vec sums[kSums];
    for (int i = 0; i < kSums; i++) sums[i] = (Vec){0} + factor * i;
    for (size_t round = 0; round < rounds; round++) {
#pragma GCC unroll 16
        for (int i = 0; i < kSums; i++) sums[i] = sums[i] * factor + factor;
    }
    for (int i = 1; i < kSums; i++) sums[0] += sums[i];
    for (int lane = 0; lane < LANES; lane++) kept = sums[0][lane];
    return 2.0 * LANES * kSums * rounds;
}
