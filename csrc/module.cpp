// The Python bindings: baton.backends.cpu._native.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "bit_fields.h"
#include "common.h"
#include "instruction_sets.h"
#include "int4.h"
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

void submit_masks(Machine& self, const std::vector<nb::bytes>& masks) {
    MaskQueue::Masks copies;
    for (const nb::bytes& mask : masks) copies.emplace_back(mask.c_str(), mask.size());
    self.program.submit_masks(std::move(copies));
}

nb::list collect(Machine& self) {
    nb::list results;
    for (const Batch& batch : self.program.collect()) results.append(write_results(batch));
    return results;
}

void construct_format(WeightFormat* self, Codes codes, int group, float scale, float zero,
                      const std::vector<std::tuple<FactorRole, FactorType, unsigned>>& factors,
                      const std::vector<int8_t>& levels) {
    require(factors.size() <= kMaxFactors && levels.size() <= 16, "a format has too many factors or levels");
    WeightFormat format{codes, group, scale, zero};
    for (const auto& [role, type, span] : factors) {
        require(std::has_single_bit(span), "a factor's span must be a power of two");
        format.factors[format.factor_count++] = {role, type, std::countr_zero(span)};
    }
    std::ranges::copy(levels, format.levels);
    check_format(format);
    new (self) WeightFormat(format);
}

using Bytes = Array<const uint8_t, 2>;

void pack(std::string_view instruction_set, Memory arena, MatrixPlace place, Bytes source,
          const std::vector<Bytes>& factor_arrays, Array<const int32_t> columns) {
    const Kernels& kernels = kernels_named(instruction_set);
    const Matrix matrix = locate_matrix(kernels, arena, place);
    std::vector<std::span<const uint8_t>> factors;
    for (const Bytes& each : factor_arrays) factors.emplace_back(each.data(), each.size());
    const nb::gil_scoped_release unlocked;
    matrix.pack(kernels, {source.data(), source.size()}, factors, {columns.data(), columns.size()});
}

// NumPy takes four passes for this, which would be most of the time that a GGUF file takes to load.
void unpack_fields(nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu> packed, int bits, size_t run,
                   Array<uint8_t, 2> fields) {
    const size_t rows = packed.shape(0), width = packed.shape(1);
    require((bits == 1 || bits == 2 || bits == 4) && run > 0 && width % run == 0 && packed.stride(1) == 1 &&
                fields.size() == rows * width * 8 / bits,
            "unpack_fields: the shapes do not agree");
    const uint8_t* const source = packed.data();
    const ptrdiff_t stride = packed.stride(0), row_fields = width * 8 / bits;
    uint8_t* target = fields.data();
    const nb::gil_scoped_release unlocked;
    for (size_t row = 0; row < rows; row++) {
        split_bytes({source + row * stride, width}, bits, run, target);
        target += row_fields;
    }
}

void round_rows(Array<const float, 2> weights, int bits, Array<uint8_t, 2> codes, Array<uint16_t, 2> block_scales,
                Array<int8_t, 2> group_scales, Array<int8_t, 2> zeros) {
    const size_t rows = weights.shape(0), depth = weights.shape(1);
    const size_t blocks = divide_up(depth, kBlockDepth), groups = divide_up(depth, 32);
    require((bits == 4 || bits == 5) && codes.size() == rows * depth && block_scales.size() == rows * blocks &&
                group_scales.size() == rows * groups && zeros.size() == rows * groups,
            "round_rows: the shapes do not agree");
    const nb::gil_scoped_release unlocked;
    for (size_t row = 0; row < rows; row++) {
        round_row(weights.data() + row * depth, depth, bits,
                  {codes.data() + row * depth, block_scales.data() + row * blocks, group_scales.data() + row * groups,
                   zeros.data() + row * groups});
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
    nb::enum_<Codes>(module, "Codes")
        .value("bfloat16", Codes::bfloat16)
        .value("float16", Codes::float16)
        .value("rotated_int8", Codes::rotated_int8)
        .value("uint4", Codes::uint4)
        .value("uint5", Codes::uint5)
        .value("uint6", Codes::uint6)
        .value("int8", Codes::int8)
        .value("table", Codes::table)
        .value("small_table", Codes::small_table)
        .value("fp8", Codes::fp8);
    nb::enum_<InputForm>(module, "InputForm")
        .value("floats", InputForm::floats)
        .value("rotated_int8", InputForm::rotated_int8)
        .value("int8_by_16", InputForm::int8_by_16)
        .value("int8_by_32", InputForm::int8_by_32);
    nb::enum_<FactorRole>(module, "FactorRole")
        .value("scale", FactorRole::scale)
        .value("zero", FactorRole::zero)
        .value("offset", FactorRole::offset);
    nb::enum_<FactorType>(module, "FactorType")
        .value("float32", FactorType::float32)
        .value("float16", FactorType::float16)
        .value("bfloat16", FactorType::bfloat16)
        .value("e4m3", FactorType::e4m3)
        .value("e8m0", FactorType::e8m0)
        .value("int8", FactorType::int8);
    nb::enum_<StateFormat>(module, "StateFormat")
        .value("float32", StateFormat::float32)
        .value("float16", StateFormat::float16)
        .value("bfloat16", StateFormat::bfloat16)
        .value("int8", StateFormat::int8);
    nb::enum_<Activation>(module, "Activation")
        .value("silu", Activation::silu)
        .value("gelu", Activation::gelu)
        .value("sigmoid", Activation::sigmoid)
        .value("gelu_erf", Activation::gelu_erf)
        .value("relu2", Activation::relu2)
        .value("tanh", Activation::tanh)
        .value("identity", Activation::identity);
    nb::enum_<Pooling>(module, "Pooling")
        .value("last", Pooling::last)
        .value("cls", Pooling::cls)
        .value("mean", Pooling::mean)
        .value("max", Pooling::max);
    nb::enum_<Tuning>(module, "Tuning").value("usual", Tuning::usual).value("intel", Tuning::intel);
    module.def("best_tuning", best_tuning);
    module.def("mark_idle", [](Memory board, int slot) { core_share(board, slot, 1).set_idle(); });
    module.def("thread_share",
               [](Memory board, int slot, int cores) { return core_share(board, slot, cores).threads(cores); });
    module.def("instruction_sets", instruction_sets);
    module.def("pack", pack, "instruction_set"_a, "arena"_a.noconvert(), "place"_a, "source"_a, "factors"_a,
               "columns"_a);
    module.def("input_floats", input_floats);
    module.def("unpack_fields", unpack_fields, "packed"_a, "bits"_a, "run"_a, "fields"_a.noconvert());
    module.def("round_rows", round_rows, "weights"_a, "bits"_a, "codes"_a.noconvert(), "block_scales"_a.noconvert(),
               "group_scales"_a.noconvert(), "zeros"_a.noconvert());

    nb::class_<WeightFormat>(module, "WeightFormat")
        .def("__init__", construct_format, "codes"_a, "group"_a = 0, "scale"_a = 1.0f, "zero"_a = 0.0f,
             "factors"_a = nb::tuple(), "levels"_a = nb::tuple())
        .def("column_bytes", column_bytes)
        .def_prop_ro("input_form", input_form);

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
        .def("given_embeddings", appender(make_given_embeddings))
        .def("concatenate", appender(make_concatenate))
        .def("embed_positions", appender(make_embed_positions))
        .def("embed_token_types", appender(make_embed_token_types))
        .def("rms_norm", appender(make_rms_norm))
        .def("layer_norm", appender(make_layer_norm))
        .def("add", appender(make_add))
        .def("activate", appender(make_activate))
        .def("gate", appender(make_gate))
        .def("scale", appender(make_scale))
        .def("scale_by_position", appender(make_scale_by_position))
        .def("clamped_swiglu", appender(make_clamped_swiglu))
        .def("reorder", appender(make_reorder))
        .def("rotary_angles", appender(make_rotary_angles))
        .def("rotary", appender(make_rotary))
        .def("reduce_for_adapters", appender(make_reduce_for_adapters))
        .def("quantize", appender(make_quantize))
        .def("linear", appender(make_linear))
        .def("head_linear", appender(make_head_linear))
        .def("store_kv", appender(make_store_kv))
        .def("attend", appender(make_attend))
        .def("store_hidden_states", appender(make_store_hidden_states))
        .def("previous_hidden_states", appender(make_previous_hidden_states))
        .def("route", appender(make_route))
        .def("group_by_expert", appender(make_group_by_expert))
        .def("expert_linear", appender(make_expert_linear))
        .def("combine_experts", appender(make_combine_experts))
        .def("post_copies", appender(make_post_copies))
        .def("gather_copies", appender(make_gather_copies))
        .def("combine_copies", appender(make_combine_copies))
        .def("short_convolution", appender(make_short_convolution))
        .def("scan", appender(make_scan))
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
        .def("begin_draft_head", [](Machine& self) { self.program.begin_draft_head(); })
        .def("add_adapter", &Machine::add_adapter)
        .def("remove_adapter", [](Machine& self, int number) { self.adapters.erase(number); })
        .def("submit", submit)
        .def("submit_masks", submit_masks)
        .def("fileno", [](Machine& self) { return self.program.fileno(); })
        .def("collect", collect)
        .def("close", &Machine::close);
}
