// Each token's last hidden state, which a draft head reads one position later.
#include "ops.h"

namespace baton {
namespace {

// One head as [page_size][width], which is an MLA head with no RoPE key.
class HiddenPages {
  public:
    HiddenPages(LayerPages pages, int page_size, int width) : pages_(pages), page_size_(page_size), width_(width) {
        require((pages.format == StateFormat::float16 || pages.format == StateFormat::float32) && !pages.is_state &&
                    pages.head_bytes == pages.value_bytes() * page_size * width,
                "hidden states do not fit their pages");
    }

    PagedHead head(const Batch& batch, int row) const {
        const auto after = std::ranges::upper_bound(batch.segments, row, {}, &Batch::Span::first_row);
        return {.base = pages_.base,
                .pages = pages_.table(batch, after[-1]),
                .page_stride_bytes = pages_.page_stride_bytes,
                .page_size = page_size_,
                .head_dim = width_,
                .rotary_dim = 0,
                .is_latent = true,
                .format = pages_.format};
    }

    void read(const Kernels& kernels, const Batch& batch, int row, int position, float* output) const {
        const char* page = pages_.head(head(batch, row).pages[position / page_size_], 0);
        const size_t first = size_t(position % page_size_) * width_;
        if (pages_.format == StateFormat::float16) {
            kernels.widen(Codes::float16, reinterpret_cast<const uint16_t*>(page) + first, 1, width_, output);
        } else {
            std::copy_n(reinterpret_cast<const float*>(page) + first, width_, output);
        }
    }

  private:
    const LayerPages pages_;
    const int page_size_, width_;
};

}  // namespace

OpPointer make_store_hidden_states(OpContext& context, Tensor input, LayerPages layer) {
    require(input.per_token(), "store_hidden_states: the input must have a row for each token");
    const HiddenPages pages(layer, context.limits.page_size, input.width);
    return for_each_row(input, [=, &kernels = context.kernels](const Batch& batch, int row) {
        kernels.store_kv(pages.head(batch, row), batch.positions[row], nullptr, input.row(row));
    });
}

OpPointer make_previous_hidden_states(OpContext& context, LayerPages layer, Tensor output) {
    require(output.per_token(), "previous_hidden_states: the output must have a row for each token");
    const HiddenPages pages(layer, context.limits.page_size, output.width);
    return for_each_row(output, [=, &kernels = context.kernels](const Batch& batch, int row) {
        if (const int position = batch.positions[row]) {
            pages.read(kernels, batch, row, position - 1, output.row(row));
        } else {
            std::fill_n(output.row(row), output.width, 0.0f);
        }
    });
}

}  // namespace baton
