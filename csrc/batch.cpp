#include "batch.h"

#include <algorithm>
#include <cstring>

#include "common.h"

namespace baton {
namespace {

bool all_within(std::span<const int32_t> values, int first, int end) {
    return std::all_of(values.begin(), values.end(), [=](int value) { return value >= first && value < end; });
}

void check_state_pages(const Limits& limits, int start, int end, int draft_tokens, std::span<const int32_t> table) {
    require(all_within(table, kNoPage, limits.state_count), "a state page lies outside the pool");
    const auto require_pages = [&](int first_position, int last_position) {
        for (int index = first_position / limits.page_size; index <= last_position / limits.page_size; index++) {
            require(table[index] != kNoPage, "a segment lacks a state page that it needs");
        }
    };
    if (limits.widest_window > 0) require_pages(std::max(0, start + 1 - limits.widest_window), end - 1);
    if (limits.is_recurrent && start > 0) require_pages(start - 1, start - 1);
    if (const int last = end - draft_tokens - 1; last >= start) require_pages(last, last);
}

void check_mask(const Limits& limits, const std::string& mask) {
    require(mask.empty() || mask.size() * 8 >= size_t(limits.logit_count),
            "a mask of allowed tokens is shorter than the vocabulary");
}

bool has_pending_mask(const SampleRow& sample_row) { return sample_row.allowed && sample_row.allowed->empty(); }

std::vector<int>& rows_of(std::vector<AdapterRows>& groups, const std::shared_ptr<const Adapter>& adapter) {
    const auto found = std::ranges::find(groups, adapter, &AdapterRows::adapter);
    return found == groups.end() ? groups.emplace_back(AdapterRows{adapter, {}}).rows : found->rows;
}

}  // namespace

void Batch::add_segment(const Limits& limits, int start, std::span<const int32_t> new_tokens,
                        std::span<const int32_t> sequence_pages, std::span<const int32_t> sequence_state_pages,
                        std::span<const int32_t> draft_pages) {
    require(tokens.size() + new_tokens.size() <= size_t(limits.max_rows), "the step has too many rows");
    require(start >= 0 && start < kMaxPosition, "a segment's start is out of range");
    require(start == 0 || !limits.needs_whole_prompts,
            "with bidirectional attention or pooling, a segment must start at 0");
    const int count = new_tokens.size();
    if (count == 0) return;
    require(start + count <= limits.position_count, "a segment goes beyond the model's last position");
    const size_t page_count = divide_up(start + count, limits.page_size);
    require(sequence_pages.size() >= page_count, "a segment has too few pages");
    const auto used_pages = sequence_pages.first(page_count);
    require(all_within(used_pages, 0, limits.page_count), "a page lies outside the pool");
    const int drafts = draft_pages.size();
    require(drafts <= count && all_within(draft_pages, 0, limits.state_count), "a segment's drafts do not fit it");
    if (limits.needs_state_pages()) {
        require(sequence_state_pages.size() >= page_count, "a segment has too few state pages");
        const auto table = sequence_state_pages.first(page_count);
        check_state_pages(limits, start, start + count, drafts, table);
        state_pages.insert(state_pages.end(), table.begin(), table.end());
    }

    segments.push_back({int(tokens.size()), count, pages.size(), start + count, drafts, draft_state_pages.size()});
    draft_state_pages.insert(draft_state_pages.end(), draft_pages.begin(), draft_pages.end());
    for (int done = 0; done < count; done += kSpanTokens) {
        spans.push_back({int(tokens.size()) + done, std::min(kSpanTokens, count - done), pages.size(), start + count});
    }
    for (int i = 0; i < count; i++) {
        positions.push_back(start + i);
        rotary_positions.insert(rotary_positions.end(), kRotaryAxes, start + i);
    }
    token_types.resize(positions.size());
    tokens.insert(tokens.end(), new_tokens.begin(), new_tokens.end());
    pages.insert(pages.end(), used_pages.begin(), used_pages.end());
}

void Batch::set_embeddings(std::span<const char> values, std::span<const int32_t> offsets, int width, int first_row) {
    const size_t least_bytes = width * sizeof(float);
    const size_t row_bytes = offsets.empty() ? least_bytes : values.size() / offsets.size();
    require(row_bytes >= std::max(least_bytes, sizeof(float)) && row_bytes % sizeof(float) == 0 &&
                values.size() % row_bytes == 0,
            "a segment's embeddings are not whole rows");
    const size_t count = values.size() / row_bytes, token_count = tokens.size() - first_row;
    require(offsets.empty() ? count <= token_count : count == offsets.size() && all_within(offsets, 0, token_count),
            "a segment has embeddings for tokens that it lacks");
    embeddings.resize(tokens.size());
    for (size_t index = 0; index < count; index++) {
        std::vector<float>& row = embeddings[first_row + (offsets.empty() ? index : offsets[index])];
        row.resize(row_bytes / sizeof(float));
        std::memcpy(row.data(), &values[index * row_bytes], row_bytes);
    }
}

void Batch::set_rotary_positions(std::span<const int32_t> by_axis, int first_row) {
    require(by_axis.size() == (tokens.size() - first_row) * kRotaryAxes && all_within(by_axis, 0, kMaxPosition),
            "a segment's rotary positions do not fit its tokens");
    std::ranges::copy(by_axis, rotary_positions.begin() + first_row * kRotaryAxes);
}

void Batch::set_token_types(std::span<const int32_t> types, int first_row) {
    require(types.size() == tokens.size() - first_row && all_within(types, 0, 2),
            "a segment's token types do not fit its tokens");
    std::ranges::copy(types, token_types.begin() + first_row);
}

void Batch::use_adapter(const Adapters& adapters, int number, int first_row) {
    const auto found = adapters.find(number);
    require(found != adapters.end(), "a segment names an adapter that is not loaded");
    std::vector<int>& rows = rows_of(adapter_rows[false], found->second);
    for (int row = first_row; row < int(tokens.size()); row++) rows.push_back(row);
}

void Batch::add_sample_row(const Limits& limits, SampleRow sample_row) {
    require(int(sample_rows.size()) < limits.max_rows, "the step has too many sample rows");
    require(sample_row.row >= 0 && sample_row.row < int(tokens.size()), "a sample row's row lies outside the step");
    require(sample_row.prompt_length >= 0, "a sample row's prompt length is negative");
    if (sample_row.allowed) check_mask(limits, *sample_row.allowed);
    for (const auto& [adapter, rows] : adapter_rows[false]) {
        if (std::ranges::binary_search(rows, sample_row.row))
            rows_of(adapter_rows[true], adapter).push_back(sample_rows.size());
    }
    sample_rows.push_back(std::move(sample_row));
}

void Batch::check_tokens(const Limits& limits, int previous_sample_rows) const {
    const auto check = [&](std::span<const int32_t> ids, int pending = 0, int count = 0) {
        require(all_within(ids, -pending, count ? count : limits.logit_count),
                "a token is neither in the vocabulary nor a sample row of the previous step");
    };
    check(tokens, previous_sample_rows, limits.vocab_size);
    for (const SampleRow& sample_row : sample_rows) {
        check(sample_row.history, previous_sample_rows);
        check(sample_row.banned);
        for (const TokenValue& bias : sample_row.sampling.logit_bias) check({&bias.first, 1});
        if (sample_row.given_token) check({&*sample_row.given_token, 1});
        if (sample_row.logprob_options) check(sample_row.logprob_options->token_ids);
    }
}

void Batch::fill_pending_tokens(std::span<const int32_t> previous_tokens) {
    const auto fill = [&](std::vector<int32_t>& ids) {
        for (int32_t& id : ids) {
            if (id < 0) id = previous_tokens[-1 - id];
        }
    };
    fill(tokens);
    for (SampleRow& sample_row : sample_rows) fill(sample_row.history);
}

bool Batch::has_pending_masks() const { return std::ranges::any_of(sample_rows, has_pending_mask); }

void Batch::fill_pending_masks(const Limits& limits, std::vector<std::string> masks) {
    require(std::ranges::count_if(sample_rows, has_pending_mask) == std::ssize(masks),
            "a step's masks do not match its sample rows");
    auto mask = masks.begin();
    for (SampleRow& sample_row : sample_rows) {
        if (!has_pending_mask(sample_row)) continue;
        check_mask(limits, *mask);
        sample_row.allowed = mask->empty() ? std::nullopt : std::optional(std::move(*mask));
        ++mask;
    }
}

}  // namespace baton
