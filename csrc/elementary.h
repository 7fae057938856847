// Elementary functions made of IEEE arithmetic alone. A C library's own differ in their last bits between versions and
// processors. These are good to about 1e-15, far more than the floats that their results are rounded to.
#pragma once

namespace baton::elementary {

double exp(double x);
double log(double x);       // for a positive, finite x
double softplus(double x);  // log(1 + e^x)

struct CosSin {
    double cos, sin;
};

// Accurate for angles up to 2^31 radians.
CosSin cos_sin(double angle);

}  // namespace baton::elementary
