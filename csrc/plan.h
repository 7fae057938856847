// Converts between the structs of baton/core/step.py and a Batch.
#pragma once

#include <nanobind/nanobind.h>

#include "batch.h"

namespace baton {

Batch read_plan(nanobind::handle plan, Limits limits, const Adapters& adapters);

// As `Machine.collect` in _native.pyi describes.
nanobind::tuple write_results(const Batch& batch);

}  // namespace baton
