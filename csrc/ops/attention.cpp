// The KV write and paged attention. They are separate ops, so attention finds all of a step's KV in the pool.
#include <algorithm>

#include "ops.h"

namespace baton {
namespace {

// The KV heads of one layer.
class PagedLayer {
  public:
    PagedLayer(LayerPages pages, int page_size, int head_dim, std::optional<int> rotary_dim)
        : pages_(pages), page_size_(page_size), head_dim_(head_dim), rotary_dim_(rotary_dim) {
        const size_t token_values = rotary_dim ? head_dim + *rotary_dim : 2 * head_dim;
        const size_t token_bytes =
            token_values * pages.value_bytes() + (pages.format == StateFormat::int8 ? kInt8TokenHeaderBytes : 0);
        require(pages.format != StateFormat::int8 || rotary_dim.value_or(head_dim) <= 256,
                "an int8 key has at most 256 numbers");
        require(head_dim > 0 && pages.format != StateFormat::bfloat16 &&
                    (!rotary_dim || (*rotary_dim > 0 && !pages.is_state)) &&
                    pages.head_bytes == (pages.format == StateFormat::int8 ? (token_bytes * page_size + 3) / 4 * 4
                                                                           : token_bytes * page_size),
                "an attention layer does not fit its pages");
    }

    int heads() const { return pages_.heads; }

    PagedHead head(const Batch& batch, const Batch::Span& span, int index) const {
        return {
            .base = pages_.head(0, index),
            .pages = pages_.table(batch, span),
            .page_stride_bytes = pages_.page_stride_bytes,
            .page_size = page_size_,
            .head_dim = head_dim_,
            .rotary_dim = rotary_dim_.value_or(0),
            .is_latent = rotary_dim_.has_value(),
            .format = pages_.format,
        };
    }

  private:
    const LayerPages pages_;
    const int page_size_, head_dim_;
    const std::optional<int> rotary_dim_;
};

// A tile is one span for one KV head.
class StoreKV : public Op {
  public:
    StoreKV(const Kernels& kernels, Tensor keys, Tensor values, PagedLayer layer)
        : kernels_(kernels), keys_(keys), values_(values), layer_(layer) {}

    int tile_count(const Batch& batch) const override { return batch.spans.size() * layer_.heads(); }

    void run_tile(Batch& batch, int tile, Worker) override {
        const Batch::Span& span = batch.spans[tile % batch.spans.size()];
        const int index = tile / batch.spans.size();
        const PagedHead head = layer_.head(batch, span, index);
        const int key_column = index * (keys_.width / layer_.heads()), value_column = index * head.head_dim;
        for (int row = span.first_row; row < span.first_row + span.tokens; row++) {
            kernels_.store_kv(head, batch.positions[row], keys_.row(row) + key_column, values_.row(row) + value_column);
        }
    }

  private:
    const Kernels& kernels_;
    const Tensor keys_, values_;
    const PagedLayer layer_;
};

// A tile is one span for the query heads of one KV head, or for some of them. Consecutive tiles share their KV
// head, and so in a prompt their keys.
class Attend : public Op {
  public:
    Attend(const OpContext& context, Tensor queries, std::optional<Tensor> rotary_queries, PagedLayer layer, int group,
           int window, int first_key, bool is_causal, float scale, std::vector<float> sinks, Tensor output)
        : kernels_(context.kernels),
          queries_(queries),
          output_(output),
          rotary_queries_(rotary_queries),
          layer_(layer),
          threads_(context.threads),
          group_(group),
          window_(window),
          first_key_(first_key),
          lookahead_(is_causal ? 0 : window - 1),
          scale_(scale),
          sinks_(std::move(sinks)) {}

    void prepare(const Batch& batch) override {
        // A tile's queries and outputs should stay in the second-level cache, beside a block of keys.
        constexpr int kTileBytes = 400 << 10;
        const int token_bytes = 2 * sizeof(float) * queries_.width / layer_.heads();
        const int parts_for_threads = threads_ / std::max<int>(1, batch.spans.size() * layer_.heads());
        tiles_.clear();
        for (int kv_head = 0; kv_head < layer_.heads(); kv_head++) {
            for (const Batch::Span& span : batch.spans) {
                const int parts =
                    std::min(group_, std::max(parts_for_threads, divide_up(span.tokens * token_bytes, kTileBytes)));
                for (int part = 0; part < parts; part++) {
                    const int first = part_start(group_, parts, part), end = part_start(group_, parts, part + 1);
                    tiles_.push_back({&span, kv_head, kv_head * group_ + first, end - first});
                }
            }
        }
    }

    int tile_count(const Batch&) const override { return tiles_.size(); }

    void run_tile(Batch& batch, int index, Worker) override {
        const Tile &tile = tiles_[index], &next = tiles_[std::min(index + 1, tile_count(batch) - 1)];
        const PagedHead head = layer_.head(batch, *tile.span, tile.kv_head);
        const PagedHead next_head = layer_.head(batch, *next.span, next.kv_head);
        const int row = tile.span->first_row, next_position = batch.positions[next.span->first_row];
        kernels_.attend({
            .head = head,
            .queries = queries_.from(row, tile.first_query_head * head.head_dim),
            .rotary_queries =
                rotary_queries_ ? rotary_queries_->from(row, tile.first_query_head * head.rotary_dim) : Rows{},
            .output = output_.from(row, tile.first_query_head * head.head_dim),
            .first_position = batch.positions[row],
            .tokens = tile.span->tokens,
            .query_heads = tile.query_heads,
            .window = window_,
            .first_key = first_key_,
            .lookahead = lookahead_,
            .end = tile.span->segment_end,
            .scale = scale_,
            .sinks = sinks_.empty() ? nullptr : &sinks_[tile.first_query_head],
            .next_head = &next_head,
            .next_oldest = std::max(0, next_position + 1 - window_),
            .next_length = std::min(next_position + next.span->tokens + lookahead_, next.span->segment_end),
            .scratch = scratch_floats(kernels_.attention_scratch_floats(tile.span->tokens * tile.query_heads, head)),
        });
    }

  private:
    struct Tile {
        const Batch::Span* span;
        int kv_head, first_query_head, query_heads;
    };

    const Kernels& kernels_;
    const Tensor queries_, output_;
    const std::optional<Tensor> rotary_queries_;
    const PagedLayer layer_;
    const int threads_, group_, window_, first_key_, lookahead_;
    const float scale_;
    const std::vector<float> sinks_;
    std::vector<Tile> tiles_;
};

}  // namespace

OpPointer make_store_kv(OpContext& context, Tensor keys, Tensor values, LayerPages pages, int head_dim,
                        std::optional<int> rotary_dim) {
    const PagedLayer layer(pages, context.limits.page_size, head_dim, rotary_dim);
    require(keys.per_token() && values.per_token() && values.width == pages.heads * head_dim &&
                keys.width == pages.heads * rotary_dim.value_or(head_dim),
            "store_kv: the shapes do not agree");
    if (pages.is_state) context.limits.widest_window = std::max(context.limits.widest_window, 1);
    return std::make_unique<StoreKV>(context.kernels, keys, values, layer);
}

OpPointer make_attend(OpContext& context, Tensor queries, std::optional<Tensor> rotary_queries, LayerPages pages,
                      int head_dim, std::optional<int> window, int first_key, bool is_causal, float scale,
                      std::vector<float> sinks, Tensor output) {
    require(same_shape(queries, output) && queries.per_token() && head_dim > 0 &&
                queries.width % (pages.heads * head_dim) == 0,
            "attend: the shapes do not agree");
    const int query_heads = queries.width / head_dim;
    require(!rotary_queries || (rotary_queries->per_token() && rotary_queries->width % query_heads == 0),
            "attend: the rotary queries do not agree with the others");
    require(sinks.empty() || int(sinks.size()) == query_heads, "attend: each query head needs one sink");
    require((window && is_causal) == pages.is_state && window.value_or(1) > 0,
            "attend: a causal window goes with state pages");
    context.limits.needs_whole_prompts |= !is_causal;
    const auto rotary_dim = rotary_queries ? std::optional(rotary_queries->width / query_heads) : std::nullopt;
    const PagedLayer layer(pages, context.limits.page_size, head_dim, rotary_dim);
    if (pages.is_state) context.limits.widest_window = std::max(context.limits.widest_window, *window);
    return std::make_unique<Attend>(context, queries, rotary_queries, layer, query_heads / pages.heads,
                                    std::min(window.value_or(kMaxPosition), kMaxPosition), first_key, is_causal, scale,
                                    std::move(sinks), output);
}

}  // namespace baton
