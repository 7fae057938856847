#include "machine.h"

namespace baton {
namespace {

template <class T>
T* locate(const Memory& memory, size_t offset_bytes, size_t size_bytes) {
    require(offset_bytes <= memory.size() && size_bytes <= memory.size() - offset_bytes,
            "a place lies outside its memory");
    return reinterpret_cast<T*>(memory.data() + offset_bytes);
}

}  // namespace

Matrix locate_matrix(const Kernels& kernels, const Memory& arena, MatrixPlace place) {
    const auto [offset_bytes, panels, depth, format] = place;
    require(panels > 0 && depth > 0, "a matrix is empty");
    Matrix matrix{nullptr, format, kernels.lanes, panels, depth};
    matrix.data = locate<char>(arena, offset_bytes, panels * matrix.panel_bytes());
    return matrix;
}

CoreShare core_share(const Memory& board, int slot, int cores) {
    require(slot >= 0 && slot < 64 && cores > 0, "a slot or a count of cores is out of range");
    return CoreShare(locate<uint64_t>(board, 0, sizeof(uint64_t)), slot, cores);
}

Tensor Machine::resolve(TensorPlace place) {
    const auto [offset_bytes, stride, width, per_readout, copies, members] = place;
    const int padded_width = round_up(width, 2 * program.context().kernels.lanes);
    require(width > 0 && copies > 0 && members > 0 && stride >= padded_width,
            "a tensor's rows have no room for whole panels");
    const size_t floats = (size_t(program.limits().max_rows) * members * copies - 1) * stride + padded_width;
    return {
        locate<float>(activations, offset_bytes, floats * sizeof(float)), stride, width, per_readout, copies, members};
}

Matrix Machine::resolve(MatrixPlace place) { return locate_matrix(program.context().kernels, weights, place); }

LayerPages Machine::resolve(LayerPlace place) {
    const auto [offset_bytes, page_stride_bytes, heads, head_bytes, format, is_tail] = place;
    const int page_count = is_tail ? program.limits().tail_count : program.limits().page_count;
    require(heads > 0 && page_count > 0, "a layer has no heads or no pages");
    const size_t bytes = (page_count - 1) * page_stride_bytes + heads * head_bytes + kOverreadBytes;
    return {locate<char>(pool, offset_bytes, bytes), ptrdiff_t(page_stride_bytes), heads, head_bytes, format, is_tail};
}

std::optional<Tensor> Machine::resolve(std::optional<TensorPlace> place) {
    return place ? std::optional(resolve(*place)) : std::nullopt;
}

std::vector<Matrix> Machine::resolve(std::vector<MatrixPlace> places) {
    std::vector<Matrix> matrices;
    for (const MatrixPlace& place : places) matrices.push_back(resolve(place));
    return matrices;
}

void Machine::close() {
    program.close();
    weights = activations = pool = board = Memory();
}

}  // namespace baton
