// One step's inputs and results. baton/core/step.py documents the fields that mirror its own.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "adapter.h"

namespace baton {

using TokenValue = std::pair<int32_t, float>;

struct Sampling {
    double temperature, top_p;
    int64_t top_k;
    float min_p, repetition_penalty, frequency_penalty, presence_penalty;
    std::vector<TokenValue> logit_bias;
};

struct LogprobOptions {
    int top;
    std::vector<int32_t> token_ids;
    bool hidden_state;
};

struct Logprobs {
    float chosen;
    std::vector<TokenValue> top;
    std::vector<float> requested;
};

struct SampleRow {
    int row;
    Sampling sampling;
    double draw;
    std::vector<int32_t> history;
    int prompt_length;
    std::vector<int32_t> banned;
    std::optional<std::string> allowed;  // empty while it is pending
    std::optional<int32_t> given_token;
    std::optional<LogprobOptions> logprob_options;

    int32_t token = 0;
    bool has_finite_logits = true;
    std::optional<Logprobs> logprobs;
    std::vector<float> hidden_state;
};

constexpr int kMaxPosition = 1 << 30;  // leaves room to add to a position without overflow
constexpr int32_t kNoPage = -1;
constexpr int kRotaryAxes = 3;

struct Limits {
    int max_rows, vocab_size, page_size, page_count, state_count;
    // The rest follow from the program's ops.
    int embedding_width = 0;
    int logit_count = 0;                // the vocabulary's size, but for a pooling model
    int position_count = kMaxPosition;  // rows of the table of positions
    int widest_window = 0;
    bool is_recurrent = false;
    bool needs_whole_prompts = false;
    int routed_experts = 0;     // over all `route` ops
    bool is_last_stage = true;  // earlier pipeline stages have no sample rows

    bool needs_state_pages() const { return widest_window > 0 || is_recurrent; }
};

struct Batch {
    static constexpr int kSpanTokens = 16;

    // Consecutive rows of one segment.
    struct Span {
        int first_row, tokens;
        size_t first_page;  // where the segment's pages start in `pages`, and in `state_pages`
        int segment_end;    // the position after the segment's last token
        // A segment's last tokens may be drafts, whose pages start here in `draft_state_pages`.
        int draft_tokens = 0;
        size_t first_draft_page = 0;
    };

    bool is_for_draft_head = false;
    std::vector<int32_t> tokens, positions, pages, state_pages, draft_state_pages;
    std::vector<int32_t> rotary_positions;  // [row][axis]
    std::vector<uint8_t> token_types;
    std::vector<std::vector<float>> embeddings;  // input embeddings by row; empty for rows that have none
    std::vector<Span> segments;
    std::vector<Span> spans;  // the same rows, cut to `kSpanTokens`: the unit of work for attention
    std::vector<SampleRow> sample_rows;
    // Each data-parallel rank's first gathered row, and the end: [0] for tokens, [1] for sample rows.
    std::vector<int> member_starts[2] = {{0}, {0}};
    std::vector<AdapterRows> adapter_rows[2];  // [0] for tokens, [1] for sample rows

    std::vector<uint8_t> is_row_finite;  // a result: one byte per token, so that threads can write concurrently

    // Profiling output, filled only on request.
    bool is_timed = false;
    std::vector<std::pair<int, int64_t>> op_starts_ns;  // each op that ran, by its index, and then -1 for the end
    std::vector<int32_t> expert_counts;                 // of each `route` op in turn; empty if they are not counted

    // These throw for anything that would send a kernel outside its memory.
    void add_segment(const Limits&, int start, std::span<const int32_t> tokens, std::span<const int32_t> pages,
                     std::span<const int32_t> state_pages, std::span<const int32_t> draft_state_pages);
    // These are for the rows from `first_row` to the last so far.
    // Without `offsets`, the embeddings are `width` wide and belong to the leading rows. With them, they may be wider.
    void set_embeddings(std::span<const char> values, std::span<const int32_t> offsets, int width, int first_row);
    void set_rotary_positions(std::span<const int32_t> by_axis, int first_row);
    void set_token_types(std::span<const int32_t> types, int first_row);
    void use_adapter(const Adapters&, int number, int first_row);
    void add_sample_row(const Limits&, SampleRow);
    void check_tokens(const Limits&, int previous_sample_rows) const;

    void fill_pending_tokens(std::span<const int32_t> previous_tokens);
    bool has_pending_masks() const;
    // An empty mask allows all tokens.
    void fill_pending_masks(const Limits&, std::vector<std::string> masks);
};

}  // namespace baton
