// Factories for the ops, which baton/ops/protocol.py specifies. They throw if the shapes do not agree.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "matrix.h"
#include "op.h"

namespace baton {

// rowwise.cpp
OpPointer make_embed(OpContext&, Matrix table, float scale, int first_token, int token_count, bool takes_given,
                     Tensor output);
OpPointer make_embed_positions(OpContext&, Matrix table, int position_count, Tensor output);
OpPointer make_given_embeddings(OpContext&, int first_column, Tensor output);
OpPointer make_concatenate(OpContext&, Tensor a, Tensor b, Tensor output);
OpPointer make_embed_token_types(OpContext&, Matrix table, Tensor output);
OpPointer make_rms_norm(OpContext&, Tensor input, std::vector<float> scale, float epsilon, int group, Tensor output);
OpPointer make_layer_norm(OpContext&, Tensor input, std::vector<float> scale, std::vector<float> bias, float epsilon,
                          Tensor output);
OpPointer make_add(OpContext&, Tensor a, Tensor b, float scale, Tensor output);
OpPointer make_scale(OpContext&, Tensor input, std::vector<float> factor, Tensor output);
OpPointer make_scale_by_position(OpContext&, Tensor input, double growth, int period, Tensor output);
OpPointer make_activate(OpContext&, Tensor input, Activation, Tensor output);
OpPointer make_gate(OpContext&, Tensor input, Tensor gates, Activation, Tensor output);
OpPointer make_clamped_swiglu(OpContext&, Tensor ups, Tensor gates, float alpha, float limit, Tensor output);
// `orders` has the input column for each output column: once, or for each of this rank's experts.
OpPointer make_reorder(OpContext&, Tensor input, std::vector<int> orders, bool is_by_expert, Tensor output);
OpPointer make_rotary_angles(OpContext&, std::vector<float> frequencies, double scale, std::vector<int> axes,
                             Tensor output);
OpPointer make_rotary(OpContext&, Tensor input, Tensor angles, int head_dim, Tensor output);

// adapters.cpp. The LoRA shrink step for the next `linear`, which has this matrix.
OpPointer make_reduce_for_adapters(OpContext&, Tensor input, Matrix);

// linear.cpp
OpPointer make_quantize(OpContext&, Tensor input, InputForm, Tensor output);
OpPointer make_linear(OpContext&, Tensor input, Matrix, std::vector<float> bias, std::optional<Activation> gate,
                      std::optional<Tensor> add, Tensor output);
OpPointer make_head_linear(OpContext&, Tensor input, Matrix, int heads, Tensor output);  // a head starts a panel

// attention.cpp. An MLA head has a `rotary_dim`: its keys are the RoPE keys, and its values the latents.
OpPointer make_store_kv(OpContext&, Tensor keys, Tensor values, LayerPages, int head_dim,
                        std::optional<int> rotary_dim);
OpPointer make_attend(OpContext&, Tensor queries, std::optional<Tensor> rotary_queries, LayerPages, int head_dim,
                      std::optional<int> window, int first_key, bool is_causal, float scale, std::vector<float> sinks,
                      Tensor output);

// hidden_states.cpp
OpPointer make_store_hidden_states(OpContext&, Tensor input, LayerPages);
OpPointer make_previous_hidden_states(OpContext&, LayerPages, Tensor output);

// routing.cpp
OpPointer make_route(OpContext&, Tensor logits, bool is_softmax, bool normalizes, float scale, std::vector<float> bias,
                     std::vector<float> expert_scales, int groups, int top_groups, int scores_per_group, Tensor output);

// experts.cpp. The first gives each row a copy for each of its experts, and the others work on the copies.
OpPointer make_group_by_expert(OpContext&, Tensor input, Tensor routes, int expert_count, int first_own, int end_own,
                               Tensor output);
OpPointer make_expert_linear(OpContext&, Tensor input, std::vector<Matrix>, std::vector<float> biases,
                             std::optional<Activation> gate, Tensor output);
OpPointer make_combine_experts(OpContext&, Tensor input, Tensor routes, Tensor add, Tensor output);

// expert_exchange.cpp. `post_copies` comes before each of the others. The gather gives a rank all columns of its own
// experts' copies. The last is `combine_experts` over all ranks' copies, for the rows of one replica.
using ExpertPart = std::tuple<int, int, int, int>;  // a rank's first and end expert, its first column, and how many
OpPointer make_post_copies(OpContext&, LinkPointer, Tensor input, int row_floats);
OpPointer make_gather_copies(OpContext&, LinkPointer, std::vector<ExpertPart>, Tensor output);
OpPointer make_combine_copies(OpContext&, LinkPointer, std::vector<ExpertPart>, Tensor routes, int replica, Tensor add,
                              Tensor output);

// recurrent.cpp. A scan with `write` is the gated delta rule, and one with `skip` is Mamba-2's.
OpPointer make_short_convolution(OpContext&, Tensor input, std::vector<float> weights, std::vector<float> bias,
                                 Activation, LayerPages, Tensor output);
OpPointer make_scan(OpContext&, Tensor input, std::optional<Tensor> write, Tensor step, std::vector<float> rate,
                    std::vector<float> bias, std::vector<float> skip, LayerPages, size_t convolution_bytes,
                    Tensor output);

// exchange.cpp. `post` comes before each collective, and `count_rows` before the first `gather_rows`.
OpPointer make_post(OpContext&, LinkPointer, Tensor input, int row_floats);
OpPointer make_all_reduce(OpContext&, LinkPointer, Tensor output);
OpPointer make_gather_columns(OpContext&, LinkPointer, std::vector<int> widths, Tensor output);
OpPointer make_count_rows(OpContext&, LinkPointer);
OpPointer make_gather_rows(OpContext&, LinkPointer, Tensor own, Tensor output);
OpPointer make_send(OpContext&, LinkPointer, Tensor input);
OpPointer make_receive(OpContext&, LinkPointer, Tensor output);

// sample_rows.cpp
enum class Pooling { last, cls, mean, max };
OpPointer make_sampled_rows(OpContext&, Tensor input, Pooling, Tensor output);
OpPointer make_report_hidden_state(OpContext&, Tensor input);
OpPointer make_sample(OpContext&, Tensor logits);

}  // namespace baton
