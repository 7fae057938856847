// Only exact functions of the C library are used here: `floor`, `frexp` and `ldexp`.
#include "elementary.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

namespace baton::elementary {
namespace {

// Each constant is the sum of its parts. All but the last are short, so that their multiples are exact.
constexpr double kLn2[] = {0x1.62e42ffp-1, -0x1.718432a1b0e26p-35};
constexpr double kHalfPi[] = {0x1.921fb8p+0, -0x1.5dde98p-23, 0x1.846988p-48, 0x1.8cc51701b839ap-72};

// Cody and Waite's range reduction.
double minus_multiple(double x, double count, std::span<const double> parts) {
    for (const double part : parts) x -= count * part;
    return x;
}

// log((1 + x) / (1 - x)), by its series, for |x| <= 1/3.
double twice_atanh(double x) {
    double series = 0;
#pragma GCC unroll 20
    for (int n = 33; n > 0; n -= 2) series = series * (x * x) + 2.0 / n;
    return series * x;
}

}  // namespace

double exp(double x) {
    if (std::isnan(x)) return x;
    x = std::clamp(x, -800.0, 800.0);  // beyond the range of a double either way
    const double twos = std::floor(x * std::numbers::log2e + 0.5), rest = minus_multiple(x, twos, kLn2);
    double series = 1;
#pragma GCC unroll 20
    for (int n = 13; n > 0; n--) series = 1 + series * (rest * (1.0 / n));
    return std::ldexp(series, int(twos));
}

double log(double x) {
    int twos;
    double rest = std::frexp(x, &twos);
    if (rest < std::numbers::sqrt2 / 2) rest *= 2, twos--;
    return twos * std::numbers::ln2 + twice_atanh((rest - 1) / (rest + 1));
}

double softplus(double x) {
    const double small = exp(-std::abs(x));
    return std::max(x, 0.0) + twice_atanh(small / (2 + small));
}

CosSin cos_sin(double angle) {
    const double quarters = std::floor(angle * (2 / std::numbers::pi) + 0.5);
    const double rest = minus_multiple(angle, quarters, kHalfPi), square = rest * rest;
    double cos = 1, sin = 1;
#pragma GCC unroll 20
    for (int n = 16; n > 0; n -= 2) {
        cos = 1 - cos * (square * (1.0 / (n * (n - 1))));
        sin = 1 - sin * (square * (1.0 / (n * (n + 1))));
    }
    sin *= rest;
    const double quadrant = quarters - 4 * std::floor(quarters / 4);
    if (quadrant == 1) return {-sin, cos};
    if (quadrant == 2) return {-cos, -sin};
    if (quadrant == 3) return {sin, -cos};
    return {cos, sin};
}

}  // namespace baton::elementary
