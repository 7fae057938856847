// baton.backends.cpu._native. Python owns all large memory and names places in it by offset. Offsets are
// checked here, where they become pointers.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common.h"
#include "instruction_sets.h"
#include "plan.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace baton {
namespace {

template <class T, size_t Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Memory = Array<uint8_t>;

// The named tuples of baton/backends/cpu/places.py.
using TensorPlace = std::tuple<size_t, int, int, bool>;
using MatrixPlace = std::tuple<size_t, int, int, WeightFormat>;
using LayerPlace = std::tuple<size_t, int, int>;

template <class T>
T* locate(const Memory& memory, size_t offset_bytes, size_t size_bytes) {
    require(offset_bytes <= memory.size() && size_bytes <= memory.size() - offset_bytes,
            "a place lies outside its memory");
    return reinterpret_cast<T*>(memory.data() + offset_bytes);
}

Matrix locate_matrix(const Kernels& kernels, const Memory& arena, MatrixPlace place) {
    const auto [offset_bytes, panels, depth, format] = place;
    require(panels > 0 && depth > 0, "a matrix is empty");
    Matrix matrix{nullptr, format, kernels.lanes, panels, depth};
    matrix.data = locate<char>(arena, offset_bytes, panels * matrix.panel_bytes());
    return matrix;
}

std::vector<float> copy(const Array<const float>& values) { return {values.data(), values.data() + values.size()}; }

// A program and the memory that it works in.
struct Machine {
    Memory weights, activations, pool, board;
    size_t page_stride_bytes;
    bool kv_is_float16;
    Program program;

    Tensor tensor(TensorPlace place) const {
        const auto [offset_bytes, stride, width, per_readout] = place;
        const int padded_width = round_up(width, 2 * program.kernels().lanes);
        require(width > 0 && stride >= padded_width, "a tensor's rows have no room for whole panels");
        const size_t floats = size_t(program.limits().max_rows - 1) * stride + padded_width;
        return {locate<float>(activations, offset_bytes, floats * sizeof(float)), stride, width, per_readout};
    }

    Matrix matrix(MatrixPlace place) const { return locate_matrix(program.kernels(), weights, place); }

    LayerPages layer(LayerPlace place) const {
        const auto [offset_bytes, kv_heads, head_dim] = place;
        require(kv_heads > 0 && head_dim > 0, "a layer is empty");
        const Limits& limits = program.limits();
        LayerPages layer{nullptr, ptrdiff_t(page_stride_bytes), limits.page_size, kv_heads, head_dim, kv_is_float16};
        const size_t bytes = (limits.page_count - 1) * page_stride_bytes + kv_heads * layer.head_bytes();
        layer.base = locate<char>(pool, offset_bytes, bytes + kOverreadBytes);
        return layer;
    }

    void embed(MatrixPlace place, TensorPlace output) {
        const Matrix table = matrix(place);
        require(table.panels * table.panel_columns() >= program.limits().vocab_size,
                "embed: the table is smaller than the vocabulary");
        program.set_embedding_width(table.depth);
        program.append(make_embed(program.kernels(), table, tensor(output)));
    }

    void rms_norm(TensorPlace input, Array<const float> scale, float epsilon, TensorPlace output) {
        program.append(make_rms_norm(program.kernels(), tensor(input), copy(scale), epsilon, tensor(output)));
    }

    void quantize(TensorPlace input, TensorPlace output) {
        program.append(make_quantize(program.kernels(), tensor(input), tensor(output)));
    }

    void linear(TensorPlace input, MatrixPlace place, Array<const float> bias, bool gated,
                std::optional<TensorPlace> add, TensorPlace output) {
        const auto addend = add ? std::optional(tensor(*add)) : std::nullopt;
        program.append(
            make_linear(program.kernels(), tensor(input), matrix(place), copy(bias), gated, addend, tensor(output)));
    }

    void rotary_angles(Array<const float> frequencies, TensorPlace output) {
        program.append(make_rotary_angles(copy(frequencies), tensor(output)));
    }

    void rotary(TensorPlace input, TensorPlace angles, TensorPlace output) {
        program.append(make_rotary(program.kernels(), tensor(input), tensor(angles), tensor(output)));
    }

    void store_kv(TensorPlace keys, TensorPlace values, LayerPlace place) {
        program.append(make_store_kv(program.kernels(), tensor(keys), tensor(values), layer(place)));
    }

    void attend(TensorPlace queries, LayerPlace place, TensorPlace output) {
        program.append(make_attend(program.kernels(), tensor(queries), layer(place), tensor(output)));
    }

    void readout_rows(TensorPlace input, TensorPlace output) {
        program.append(make_readout_rows(tensor(input), tensor(output)));
    }

    void report_hidden_state(TensorPlace input) { program.append(make_report_hidden_state(tensor(input))); }

    void sample(TensorPlace place) {
        const Tensor logits = tensor(place);
        require(logits.width == program.limits().vocab_size, "sample: logits must span the vocabulary");
        program.append(make_sample(program.kernels(), logits, program.threads()));
    }

    void close() {
        program.close();
        weights = activations = pool = board = Memory();
    }

    nb::list collect() {
        nb::list results;
        for (const Batch& batch : program.collect()) results.append(write_results(batch));
        return results;
    }
};

CoreShare core_share(const Memory& board, int slot, int cores) {
    require(slot >= 0 && slot < 64 && cores > 0, "a slot or a count of cores is out of range");
    return CoreShare(locate<uint64_t>(board, 0, sizeof(uint64_t)), slot, cores);
}

void construct(Machine* self, std::string_view instruction_set, int threads, int max_rows, int vocab_size,
               int page_size, int page_count, size_t page_stride_bytes, bool kv_is_float16, Memory weights,
               Memory activations, Memory pool, Memory board, int slot, int cores) {
    const Limits limits{max_rows, vocab_size, page_size, page_count};
    new (self) Machine{weights,
                       activations,
                       pool,
                       board,
                       page_stride_bytes,
                       kv_is_float16,
                       Program(kernels_named(instruction_set), limits, threads, core_share(board, slot, cores))};
}

// `source` is the bytes of rows in the matrix's own format, or in float32 for int8.
void pack(std::string_view instruction_set, Memory arena, MatrixPlace place, Array<const uint8_t, 2> source,
          Array<const int32_t> column_array) {
    const Kernels& kernels = kernels_named(instruction_set);
    const Matrix matrix = locate_matrix(kernels, arena, place);
    const std::span<const int32_t> columns(column_array.data(), column_array.size());
    const bool is_int8 = matrix.format == WeightFormat::int8;
    require(source.shape(0) == columns.size() && source.shape(1) == matrix.depth * size_t(is_int8 ? 4 : 2),
            "pack: the shapes do not agree");
    for (const int index : columns) {
        require(index >= 0 && index < matrix.panels * matrix.panel_columns(), "a column lies outside the matrix");
    }
    const nb::gil_scoped_release unlocked;
    if (is_int8) {
        matrix.pack_int8(kernels, reinterpret_cast<const float*>(source.data()), columns);
    } else {
        matrix.pack(reinterpret_cast<const uint16_t*>(source.data()), columns);
    }
}

nb::dict instruction_sets() {
    nb::dict lanes;
    for (const Kernels* kernels : supported_kernels()) lanes[kernels->name] = kernels->lanes;
    return lanes;
}

}  // namespace
}  // namespace baton

NB_MODULE(_native, module) {
    using namespace baton;
    // A runner that is still open when the process exits is no fault.
    nb::set_leak_warnings(false);

    module.attr("KERNEL_VERSION") = kKernelVersion;
    module.attr("OVERREAD_BYTES") = kOverreadBytes;
    module.attr("INT8_BLOCK") = kInt8Block;
    module.attr("INT8_WEIGHT_BLOCK_BYTES") = kInt8WeightBlockBytes;
    module.attr("INT8_INPUT_BLOCK_FLOATS") = kInt8InputBlockFloats;
    nb::enum_<WeightFormat>(module, "WeightFormat")
        .value("bfloat16", WeightFormat::bfloat16)
        .value("float16", WeightFormat::float16)
        .value("int8", WeightFormat::int8);
    module.def("mark_idle", [](Memory board, int slot) { core_share(board, slot, 1).set_idle(); });
    module.def("instruction_sets", instruction_sets);
    module.def("pack", pack, "instruction_set"_a, "arena"_a.noconvert(), "place"_a, "source"_a, "columns"_a);

    nb::class_<Machine>(module, "Machine")
        .def("__init__", construct, nb::kw_only(), "instruction_set"_a, "threads"_a, "max_rows"_a, "vocab_size"_a,
             "page_size"_a, "page_count"_a, "page_stride_bytes"_a, "kv_is_float16"_a, "weights"_a.noconvert(),
             "activations"_a.noconvert(), "pool"_a.noconvert(), "board"_a.noconvert(), "slot"_a, "cores"_a)
        .def("embed", &Machine::embed)
        .def("rms_norm", &Machine::rms_norm)
        .def("quantize", &Machine::quantize)
        .def("linear", &Machine::linear, "input"_a, "matrix"_a, "bias"_a, "gated"_a, "add"_a.none(), "output"_a)
        .def("rotary_angles", &Machine::rotary_angles)
        .def("rotary", &Machine::rotary)
        .def("store_kv", &Machine::store_kv)
        .def("attend", &Machine::attend)
        .def("readout_rows", &Machine::readout_rows)
        .def("report_hidden_state", &Machine::report_hidden_state)
        .def("sample", &Machine::sample)
        .def("submit",
             [](Machine& self, nb::handle plan) { self.program.submit(read_plan(plan, self.program.limits())); })
        .def("fileno", [](Machine& self) { return self.program.fileno(); })
        .def("collect", &Machine::collect)
        .def("close", &Machine::close)
        .def("start_timing", [](Machine& self) { self.program.is_timed = true; })
        .def("op_seconds", [](Machine& self) { return self.program.op_seconds(); });
}
