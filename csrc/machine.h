// A program and the memory that it works in. Python owns all large memory and names places in it by offset.
// Offsets are checked here, where they become pointers.
#pragma once

#include <nanobind/ndarray.h>

#include <tuple>

#include "matrix.h"
#include "program.h"

namespace baton {

template <class T, size_t Dimensions = 1>
using Array = nanobind::ndarray<T, nanobind::ndim<Dimensions>, nanobind::c_contig, nanobind::device::cpu>;
using Memory = Array<uint8_t>;

// The named tuples of baton/backends/cpu/offsets.py.
using TensorPlace = std::tuple<size_t, int, int, bool, int, int>;
using MatrixPlace = std::tuple<size_t, int, int, WeightFormat>;
using LayerPlace = std::tuple<size_t, size_t, int, size_t, StateFormat, bool>;
// The product, its `down`, where its `up` starts, and each panel's depth and two starts.
using FactorsPlace = std::tuple<size_t, MatrixPlace, size_t, Array<const int32_t, 2>>;

Matrix locate_matrix(const Kernels&, const Memory& arena, MatrixPlace);
CoreShare core_share(const Memory& board, int slot, int cores);

struct Machine {
    Memory weights, activations, pool, board;
    Program program;
    Adapters adapters = {};

    // Each turns what Python passes for an op's argument into what the op takes.
    Tensor resolve(TensorPlace);
    Matrix resolve(MatrixPlace);
    LayerPages resolve(LayerPlace);
    std::optional<Tensor> resolve(std::optional<TensorPlace>);
    std::vector<Matrix> resolve(std::vector<MatrixPlace>);
    std::vector<float> resolve(Array<const float> values) { return {values.data(), values.data() + values.size()}; }
    auto resolve(auto plain) { return plain; }

    void add_adapter(int number, Memory, std::vector<FactorsPlace>);
    void close();
};

}  // namespace baton
