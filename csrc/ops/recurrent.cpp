// A tile is one segment for one head, so a head's state is read before anything can overwrite it.
#include <algorithm>

#include "elementary.h"
#include "ops.h"

namespace baton {
namespace {

class RecurrentOp : public Op {
  public:
    RecurrentOp(OpContext& context, LayerPages pages, int tiles_per_segment)
        : kernels_(context.kernels),
          pages_(pages),
          page_size_(context.limits.page_size),
          tiles_per_segment_(tiles_per_segment) {
        require(pages.is_state, "a recurrent layer needs state pages");
        context.limits.is_recurrent = true;
    }

    int tile_count(const Batch& batch) const override { return batch.segments.size() * tiles_per_segment_; }

  protected:
    // Head by head, so that each thread's share has as much of a long segment as the others'.
    const Batch::Span& segment_of(const Batch& batch, int tile) const {
        return batch.segments[tile % batch.segments.size()];
    }
    int head_of(const Batch& batch, int tile) const { return tile / batch.segments.size(); }

    // Cuts a segment wherever its state is to be saved, and calls `body(first_row, end_row, source, target)` for
    // each piece. The last two are the head's state before and after it. At position 0, `source` is null.
    template <class Body>
    void for_each_piece(const Batch& batch, const Batch::Span& segment, int head, Body body) const {
        const int32_t* table = pages_.table(batch, segment);
        const int start = batch.positions[segment.first_row], end = start + segment.tokens - segment.draft_tokens;
        const char* source = start > 0 ? pages_.head(table[(start - 1) / page_size_], head) : nullptr;
        int first_row = segment.first_row;
        for (int index = start / page_size_; start < end && index * page_size_ < end; index++) {
            if (table[index] == kNoPage) continue;
            const int end_row = segment.first_row + std::min((index + 1) * page_size_, end) - start;
            char* target = pages_.head(table[index], head);
            body(first_row, end_row, source, target);
            first_row = end_row;
            source = target;
        }
        for (int draft = 0; draft < segment.draft_tokens; draft++, first_row++) {
            char* target = pages_.head(batch.draft_state_pages[segment.first_draft_page + draft], head);
            body(first_row, first_row + 1, source, target);
            source = target;
        }
    }

    const Kernels& kernels_;
    const LayerPages pages_;

  private:
    const int page_size_, tiles_per_segment_;
};

// A head's channels are cut into tiles too, since Mamba-2 may have one head of thousands.
class ShortConvolution : public RecurrentOp {
  public:
    static constexpr int kMaxTaps = 16, kTileChannels = 512;

    ShortConvolution(OpContext& context, Tensor input, std::vector<float> weights, std::vector<float> bias,
                     Activation activation, LayerPages pages, Tensor output)
        : RecurrentOp(context, pages, pages.heads * divide_up(input.width / pages.heads, kTileChannels)),
          input_(input),
          output_(output),
          weights_(std::move(weights)),
          bias_(std::move(bias)),
          activation_(activation),
          taps_(weights_.size() / input.width),
          channels_(input.width / pages.heads) {
        require(taps_ > 0 && taps_ <= kMaxTaps, "short_convolution: it takes from 1 to 16 taps");
        require((taps_ - 1) * channels_ * sizeof(float) <= pages.head_bytes,
                "short_convolution: its state does not fit a page");
    }

    void run_tile(Batch& batch, int tile, Worker) override {
        const int parts = divide_up(channels_, kTileChannels), head = head_of(batch, tile) / parts;
        const int first = head_of(batch, tile) % parts * kTileChannels, column = head * channels_ + first;
        const int width = std::min(kTileChannels, channels_ - first);
        const Rows weights{&weights_[column], input_.width};
        const float* bias = bias_.empty() ? nullptr : &bias_[column];
        float* const earlier = scratch_floats(taps_ * width);
        for_each_piece(
            batch, segment_of(batch, tile), head, [&](int first_row, int end_row, const char* source, char* target) {
                for (int tap = 0; tap < taps_ - 1; tap++) {
                    if (source) {
                        std::copy_n(reinterpret_cast<const float*>(source) + tap * channels_ + first, width,
                                    earlier + tap * width);
                    } else {
                        std::fill_n(earlier + tap * width, width, 0.0f);
                    }
                }
                const float* inputs[kMaxTaps];
                for (int row = first_row; row < end_row; row++) {
                    for (int tap = 0; tap < taps_; tap++) {
                        const int from = row - (taps_ - 1) + tap;
                        inputs[tap] =
                            from >= first_row ? input_.row(from) + column : earlier + (row - first_row + tap) * width;
                    }
                    kernels_.convolve(inputs, weights, bias, activation_, taps_, width, output_.row(row) + column);
                }
                for (int tap = 1; tap < taps_; tap++) {
                    std::copy_n(inputs[tap], width, reinterpret_cast<float*>(target) + (tap - 1) * channels_ + first);
                }
            });
    }

  private:
    const Tensor input_, output_;
    std::vector<float> weights_, bias_;
    const Activation activation_;
    const int taps_, channels_;
};

// The delta rule if it has `write`, and Mamba-2's scan if it has `skip`. Its heads are the value heads, of which
// several share a query, a key and a head of the page.
class Scan : public RecurrentOp {
  public:
    Scan(OpContext& context, Tensor input, std::optional<Tensor> write, Tensor step, const std::vector<float>& rate,
         std::vector<float> bias, std::vector<float> skip, LayerPages pages, size_t convolution_bytes, Tensor output)
        : RecurrentOp(context, pages, step.width),
          input_(input),
          step_(step),
          output_(output),
          write_(write),
          bias_(std::move(bias)),
          skip_(std::move(skip)),
          values_per_head_(step.width / pages.heads),
          key_dim_((input.width - output.width) / (2 * pages.heads)),
          value_dim_(output.width / step.width),
          convolution_bytes_(convolution_bytes) {
        require(convolution_bytes <= pages.head_bytes &&
                    values_per_head_ * matrix_bytes() <= pages.head_bytes - convolution_bytes,
                "scan: its state does not fit a page");
        for (const float logarithm : rate) rates_.push_back(elementary::exp(logarithm));
    }

    void run_tile(Batch& batch, int tile, Worker) override {
        const Batch::Span& segment = segment_of(batch, tile);
        const int value_head = head_of(batch, tile), head = value_head / values_per_head_;
        const int place = value_head % values_per_head_, column = head * (input_.width / pages_.heads);
        const size_t offset_bytes = convolution_bytes_ + place * matrix_bytes();
        float* const strip = scratch_floats(key_dim_ * kStateStripFloats + 2 * segment.tokens);
        float *const decays = strip + key_dim_ * kStateStripFloats, *const strengths = decays + segment.tokens;

        for_each_piece(batch, segment, head, [&](int first_row, int end_row, const char* source, char* target) {
            for (int row = first_row; row < end_row; row++) {
                const double step = elementary::softplus(step_.row(row)[value_head] + bias_[value_head]);
                decays[row - first_row] = elementary::exp(-rates_[value_head] * step);
                strengths[row - first_row] = write_ ? write_->row(row)[value_head] : float(step);
            }
            if (write_) kernels_.activate(Activation::sigmoid, strengths, end_row - first_row, strengths);
            kernels_.scan({
                .queries = input_.from(first_row, column),
                .keys = input_.from(first_row, column + key_dim_),
                .values = input_.from(first_row, column + 2 * key_dim_ + place * value_dim_),
                .output = output_.from(first_row, value_head * value_dim_),
                .decays = decays,
                .strengths = strengths,
                .skip = write_ ? nullptr : &skip_[value_head],
                .tokens = end_row - first_row,
                .key_dim = key_dim_,
                .value_dim = value_dim_,
                .format = pages_.format,
                .source = source ? source + offset_bytes : nullptr,
                .target = target + offset_bytes,
                .scratch = strip,
            });
        });
    }

  private:
    size_t matrix_bytes() const { return size_t(key_dim_) * value_dim_ * pages_.value_bytes(); }

    const Tensor input_, step_, output_;
    const std::optional<Tensor> write_;
    std::vector<double> rates_;
    const std::vector<float> bias_, skip_;
    const int values_per_head_, key_dim_, value_dim_;
    const size_t convolution_bytes_;
};

}  // namespace

OpPointer make_short_convolution(OpContext& context, Tensor input, std::vector<float> weights, std::vector<float> bias,
                                 Activation activation, LayerPages pages, Tensor output) {
    require(same_shape(input, output) && input.per_token() && input.width % pages.heads == 0 &&
                weights.size() % input.width == 0 && (bias.empty() || int(bias.size()) == input.width),
            "short_convolution: the shapes do not agree");
    return std::make_unique<ShortConvolution>(context, input, std::move(weights), std::move(bias), activation, pages,
                                              output);
}

OpPointer make_scan(OpContext& context, Tensor input, std::optional<Tensor> write, Tensor step, std::vector<float> rate,
                    std::vector<float> bias, std::vector<float> skip, LayerPages pages, size_t convolution_bytes,
                    Tensor output) {
    const int value_heads = step.width, query_and_key_columns = input.width - output.width;
    require(input.per_token() && output.per_token() && step.per_token() &&
                (write ? same_shape(*write, step) : skip.size() == rate.size()) && int(rate.size()) == value_heads &&
                bias.size() == rate.size() && value_heads % pages.heads == 0 && output.width % value_heads == 0 &&
                query_and_key_columns > 0 && query_and_key_columns % (2 * pages.heads) == 0,
            "scan: the shapes do not agree");
    return std::make_unique<Scan>(context, input, write, step, rate, std::move(bias), std::move(skip), pages,
                                  convolution_bytes, output);
}

}  // namespace baton
