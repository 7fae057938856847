#include "op.h"

#include <vector>

namespace baton {

float* scratch_floats(size_t count) {
    struct alignas(kCacheLineBytes) Line {
        float values[kCacheLineBytes / sizeof(float)];
    };
    thread_local std::vector<Line> lines;
    lines.resize(std::max(lines.size(), count * sizeof(float) / sizeof(Line) + 1));
    return reinterpret_cast<float*>(lines.data());
}

}  // namespace baton
