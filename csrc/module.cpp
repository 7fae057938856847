// The Python bindings: baton.backends.cpu._native.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common.h"
#include "instruction_sets.h"
#include "machine.h"
#include "ops/ops.h"
#include "plan.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace baton {
namespace {

// What Python passes for an op's argument of each type.
template <class T>
struct Passed : std::type_identity<T> {};
template <>
struct Passed<Tensor> : std::type_identity<TensorPlace> {};
template <>
struct Passed<std::optional<Tensor>> : std::type_identity<std::optional<TensorPlace>> {};
template <>
struct Passed<Matrix> : std::type_identity<MatrixPlace> {};
template <>
struct Passed<std::vector<Matrix>> : std::type_identity<std::vector<MatrixPlace>> {};
template <>
struct Passed<LayerPages> : std::type_identity<LayerPlace> {};
template <>
struct Passed<std::vector<float>> : std::type_identity<Array<const float>> {};

// The method that appends the op which `make` makes.
template <class... Arguments>
auto appender(OpPointer (*make)(OpContext&, Arguments...)) {
    return [make](Machine& self, typename Passed<Arguments>::type... arguments) {
        self.program.append(make(self.program.context(), self.resolve(std::move(arguments))...));
    };
}

void construct(Machine* self, std::string_view instruction_set, Tuning tuning, int threads, int max_rows,
               int vocab_size, int page_size, int page_count, int state_count, Memory weights, Memory activations,
               Memory pool, Memory board, int slot, int cores) {
    const Limits limits{max_rows, vocab_size, page_size, page_count, state_count};
    new (self)
        Machine{weights, activations, pool, board,
                Program(kernels_named(instruction_set, tuning), limits, threads, core_share(board, slot, cores))};
}

void construct_link(GroupLink* self, Memory memory, GroupLink::Shape shape, int member) {
    new (self) GroupLink({memory.data(), memory.size()}, shape, member);
}

void submit(Machine& self, nb::handle plan, bool is_timed, bool counts_experts) {
    Batch batch = read_plan(plan, self.program.limits(), self.adapters);
    batch.is_timed = is_timed;
    if (counts_experts) batch.expert_counts.resize(self.program.limits().routed_experts);
    self.program.submit(std::move(batch));
}

nb::list collect(Machine& self) {
    nb::list results;
    for (const Batch& batch : self.program.collect()) results.append(write_results(batch));
    return results;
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
    nb::enum_<StateFormat>(module, "StateFormat")
        .value("float32", StateFormat::float32)
        .value("float16", StateFormat::float16)
        .value("bfloat16", StateFormat::bfloat16);
    nb::enum_<Activation>(module, "Activation")
        .value("silu", Activation::silu)
        .value("gelu", Activation::gelu)
        .value("sigmoid", Activation::sigmoid);
    nb::enum_<Tuning>(module, "Tuning").value("usual", Tuning::usual).value("intel", Tuning::intel);
    module.def("best_tuning", best_tuning);
    module.def("mark_idle", [](Memory board, int slot) { core_share(board, slot, 1).set_idle(); });
    module.def("instruction_sets", instruction_sets);
    module.def("pack", pack, "instruction_set"_a, "arena"_a.noconvert(), "place"_a, "source"_a, "columns"_a);

    nb::class_<GroupLink::Shape>(module, "LinkShape")
        .def(nb::init<int, int, size_t>(), "members"_a, "lead_rounds"_a, "slot_floats"_a)
        .def_prop_ro("size_bytes", &GroupLink::Shape::size_bytes)
        .def("slot_start_bytes", &GroupLink::Shape::slot_start_bytes);
    nb::class_<GroupLink>(module, "GroupLink")
        .def("__init__", construct_link, "memory"_a.noconvert(), "shape"_a, "member"_a, nb::keep_alive<1, 2>())
        .def("next_to_forward", &GroupLink::next_to_forward, nb::call_guard<nb::gil_scoped_release>())
        .def("finish_forward", &GroupLink::finish_forward)
        .def("close", &GroupLink::close);

    nb::class_<Machine>(module, "Machine")
        .def("__init__", construct, nb::kw_only(), "instruction_set"_a, "tuning"_a, "threads"_a, "max_rows"_a,
             "vocab_size"_a, "page_size"_a, "page_count"_a, "state_count"_a, "weights"_a.noconvert(),
             "activations"_a.noconvert(), "pool"_a.noconvert(), "board"_a.noconvert(), "slot"_a, "cores"_a)
        .def("embed", appender(make_embed))
        .def("embed_positions", appender(make_embed_positions))
        .def("rms_norm", appender(make_rms_norm))
        .def("layer_norm", appender(make_layer_norm))
        .def("add", appender(make_add))
        .def("activate", appender(make_activate))
        .def("gate", appender(make_gate))
        .def("rotary_angles", appender(make_rotary_angles))
        .def("rotary", appender(make_rotary))
        .def("reduce_for_adapters", appender(make_reduce_for_adapters))
        .def("quantize", appender(make_quantize))
        .def("linear", appender(make_linear))
        .def("head_linear", appender(make_head_linear))
        .def("store_kv", appender(make_store_kv))
        .def("attend", appender(make_attend))
        .def("route", appender(make_route))
        .def("group_by_expert", appender(make_group_by_expert))
        .def("expert_linear", appender(make_expert_linear))
        .def("combine_experts", appender(make_combine_experts))
        .def("post_copies", appender(make_post_copies))
        .def("gather_copies", appender(make_gather_copies))
        .def("combine_copies", appender(make_combine_copies))
        .def("short_convolution", appender(make_short_convolution))
        .def("gated_delta", appender(make_gated_delta))
        .def("post", appender(make_post))
        .def("all_reduce", appender(make_all_reduce))
        .def("gather_columns", appender(make_gather_columns))
        .def("count_rows", appender(make_count_rows))
        .def("gather_rows", appender(make_gather_rows))
        .def("send", appender(make_send))
        .def("receive", appender(make_receive))
        .def("sampled_rows", appender(make_sampled_rows))
        .def("report_hidden_state", appender(make_report_hidden_state))
        .def("sample", appender(make_sample))
        .def("add_adapter", &Machine::add_adapter)
        .def("remove_adapter", [](Machine& self, int number) { self.adapters.erase(number); })
        .def("submit", submit)
        .def("fileno", [](Machine& self) { return self.program.fileno(); })
        .def("collect", collect)
        .def("close", &Machine::close);
}
