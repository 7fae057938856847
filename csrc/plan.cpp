#include "plan.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <string_view>

namespace nb = nanobind;

namespace baton {
namespace {

template <class T>
T field(nb::handle owner, const char* name) {
    return nb::cast<T>(owner.attr(name));
}

// An array('i') is copied in one piece, and any other sequence item by item.
std::vector<int32_t> int_field(nb::handle owner, const char* name) {
    const nb::object source = owner.attr(name);
    if (PyObject_CheckBuffer(source.ptr())) {
        Py_buffer view;
        if (PyObject_GetBuffer(source.ptr(), &view, PyBUF_FORMAT | PyBUF_ND) != 0) throw nb::python_error();
        const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
        if (std::string_view(view.format) == "i") {
            const auto* first = static_cast<const int32_t*>(view.buf);
            return {first, first + view.len / sizeof(int32_t)};
        }
    }
    return nb::cast<std::vector<int32_t>>(source);
}

Sampling read_sampling(nb::handle sampling) {
    return {
        .temperature = field<double>(sampling, "temperature"),
        .top_p = field<double>(sampling, "top_p"),
        .top_k = field<int64_t>(sampling, "top_k"),
        .min_p = field<float>(sampling, "min_p"),
        .repetition_penalty = field<float>(sampling, "repetition_penalty"),
        .frequency_penalty = field<float>(sampling, "frequency_penalty"),
        .presence_penalty = field<float>(sampling, "presence_penalty"),
        .logit_bias = field<std::vector<TokenValue>>(sampling, "logit_bias"),
    };
}

SampleRow read_sample_row(nb::handle source) {
    SampleRow sample_row;
    sample_row.row = field<int>(source, "row");
    sample_row.sampling = read_sampling(source.attr("sampling"));
    sample_row.draw = field<double>(source, "draw");
    sample_row.history = int_field(source, "history");
    sample_row.prompt_length = field<int>(source, "prompt_length");
    sample_row.banned = int_field(source, "banned");
    sample_row.given_token = field<std::optional<int32_t>>(source, "given_token");
    if (const nb::object allowed = source.attr("allowed"); !allowed.is_none()) {
        const auto mask = nb::cast<nb::bytes>(allowed);
        sample_row.allowed.emplace(mask.c_str(), mask.size());
    }
    if (const nb::object options = source.attr("logprobs"); !options.is_none()) {
        sample_row.logprob_options = {field<int>(options, "top"), int_field(options, "token_ids"),
                                      field<bool>(options, "hidden_state")};
    }
    return sample_row;
}

}  // namespace

Batch read_plan(nb::handle plan, Limits limits, const Adapters& adapters) {
    Batch batch;
    batch.is_for_draft_head = field<bool>(plan, "is_for_draft_head");
    if (batch.is_for_draft_head) {  // which has no state pages
        limits.widest_window = 0;
        limits.is_recurrent = false;
    }
    for (const nb::handle segment : plan.attr("segments")) {
        const auto state_pages =
            limits.needs_state_pages() ? int_field(segment, "state_pages") : std::vector<int32_t>();
        const auto draft_pages = limits.is_recurrent ? int_field(segment, "draft_state_pages") : std::vector<int32_t>();
        const int first_row = batch.tokens.size();
        batch.add_segment(limits, field<int>(segment, "start"), int_field(segment, "tokens"),
                          int_field(segment, "pages"), state_pages, draft_pages);
        if (const auto values = field<nb::bytes>(segment, "embeddings"); values.size() > 0) {
            batch.set_embeddings({values.c_str(), values.size()}, int_field(segment, "embedded_rows"),
                                 limits.embedding_width, first_row);
        }
        if (const auto positions = int_field(segment, "rotary_positions"); !positions.empty()) {
            batch.set_rotary_positions(positions, first_row);
        }
        if (const auto types = int_field(segment, "token_types"); !types.empty())
            batch.set_token_types(types, first_row);
        if (const int number = field<int>(segment, "adapter")) batch.use_adapter(adapters, number, first_row);
    }
    if (!limits.is_last_stage) return batch;
    for (const nb::handle sample_row : plan.attr("sample_rows"))
        batch.add_sample_row(limits, read_sample_row(sample_row));
    return batch;
}

nb::tuple write_results(const Batch& batch) {
    nb::list tokens, logprobs;
    std::vector<uint8_t> is_row_finite = batch.is_row_finite;
    for (const SampleRow& sample_row : batch.sample_rows) {
        if (!sample_row.has_finite_logits) is_row_finite[sample_row.row] = false;
        tokens.append(sample_row.token);
        if (const auto& found = sample_row.logprobs) {
            const nb::bytes state(sample_row.hidden_state.data(), sample_row.hidden_state.size() * sizeof(float));
            logprobs.append(nb::make_tuple(found->chosen, found->top, found->requested, state));
        } else {
            logprobs.append(nb::none());
        }
    }
    nb::list results(nb::make_tuple(tokens, logprobs, batch.tokens.size(), batch.op_starts_ns, batch.expert_counts));
    for (size_t row = 0; row < is_row_finite.size(); row++) {
        if (!is_row_finite[row]) results.append(row);
    }
    return nb::tuple(results);
}

}  // namespace baton
