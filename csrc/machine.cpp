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
    matrix.data = locate<char>(arena, offset_bytes, panels * matrix.panel_bytes);
    return matrix;
}

CoreShare core_share(const Memory& board, int slot, int cores) {
    require(slot >= 0 && slot < 64 && cores > 0, "a slot or a count of cores is out of range");
    return CoreShare(locate<uint64_t>(board, 0, CoreShare::kBytes), slot, cores);
}

Tensor Machine::resolve(TensorPlace place) {
    const auto [offset_bytes, stride, width, per_sample_row, copies, members] = place;
    const int padded_width = round_up(width, 2 * program.context().kernels.lanes);
    require(width > 0 && copies > 0 && members > 0 && stride >= padded_width,
            "a tensor's rows have no room for whole panels");
    const size_t floats = (size_t(program.limits().max_rows) * members * copies - 1) * stride + padded_width;
    return {locate<float>(activations, offset_bytes, floats * sizeof(float)),
            stride,
            width,
            per_sample_row,
            copies,
            members};
}

Matrix Machine::resolve(MatrixPlace place) { return locate_matrix(program.context().kernels, weights, place); }

LayerPages Machine::resolve(LayerPlace place) {
    const auto [offset_bytes, page_stride_bytes, heads, head_bytes, format, is_state] = place;
    const int page_count = is_state ? program.limits().state_count : program.limits().page_count;
    require(heads > 0 && page_count > 0, "a layer has no heads or no pages");
    const size_t bytes = (page_count - 1) * page_stride_bytes + heads * head_bytes + kOverreadBytes;
    return {locate<char>(pool, offset_bytes, bytes), ptrdiff_t(page_stride_bytes), heads, head_bytes, format, is_state};
}

std::optional<Tensor> Machine::resolve(std::optional<TensorPlace> place) {
    return place ? std::optional(resolve(*place)) : std::nullopt;
}

std::vector<Matrix> Machine::resolve(std::vector<MatrixPlace> places) {
    std::vector<Matrix> matrices;
    for (const MatrixPlace& place : places) matrices.push_back(resolve(place));
    return matrices;
}

void Machine::add_adapter(int number, Memory memory, std::vector<FactorsPlace> places) {
    const OpContext& context = program.context();
    Adapter adapter{std::vector<std::optional<Factors>>(context.products.size()), std::make_shared<Memory>(memory)};
    for (auto [product, down_place, offset_bytes, panels] : places) {
        require(product < context.products.size(), "an adapter names a product that does not exist");
        const Matrix &matrix = context.products[product], down = locate_matrix(context.kernels, memory, down_place);
        require(down.format.codes == Codes::float16 && down.depth == matrix.depth &&
                    int(panels.shape(0)) == matrix.panels && panels.shape(1) == 3,
                "an adapter's factors do not fit their product");
        std::vector<UpPanel> up;
        for (int panel = 0; panel < matrix.panels; panel++) {
            const int depth = panels(panel, 0), low = panels(panel, 1), high = panels(panel, 2);
            require(
                std::min({depth, low, high}) >= 0 && std::max(low, high) <= down.panels * down.panel_columns() - depth,
                "an adapter's panel reads beyond its ranks");
            const size_t bytes = sizeof(uint16_t) * depth * matrix.panel_columns();
            up.push_back({locate<uint16_t>(memory, offset_bytes, bytes), depth, {low, high}});
            offset_bytes += bytes;
        }
        adapter.by_product[product] = Factors{down, std::move(up)};
    }
    adapters[number] = std::make_shared<const Adapter>(std::move(adapter));
}

void Machine::close() {
    program.close();
    adapters.clear();
    weights = activations = pool = board = Memory();
}

}  // namespace baton
