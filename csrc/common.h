#pragma once

#include <cstddef>
#include <stdexcept>

namespace baton {

// Python sees a ValueError.
inline void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int multiple) { return divide_up(a, multiple) * multiple; }

// The start of part `index` when `count` items are split into `parts` nearly equal parts.
constexpr int part_start(int count, int parts, int index) { return static_cast<long long>(count) * index / parts; }

}  // namespace baton
