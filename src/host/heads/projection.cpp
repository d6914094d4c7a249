// Finds each linear's heads, and fills in the parameters of the epilogue or of the streaming
// kernel.
#include "host/heads/projection.h"

#include "heads/gather_angles.h"
#include "heads/streaming_heads.h"
#include "host/heads/columns.h"
#include "host/runtime/cuda_check.h"
#include "host/runtime/launch.h"
#include "streaming/unfused_epilogue.h"

namespace freenorm::detail {
namespace {

// Gives the pass the heads of one linear.
void add_parts(StreamingHeadsParams& pass, const LinearHeads& heads, const ConstMatrix& product,
               const ConstVector& bias, const Matrix& output) {
  const auto add = [&](HeadKind kind, int first, int end) {
    if (first < end) {
      pass.parts[kind] = {(end - first) / pass.transform.layout.size,
                          columns_between(product, first, end), columns_between(bias, first, end),
                          columns_between(output, first, end)};
    }
  };
  add(kQuery, 0, heads.query_end);
  add(kKey, heads.query_end, heads.key_end);
}

}  // namespace

HeadProjection::HeadProjection(const HeadTransform& heads, const std::optional<HeadSaves>& saves,
                               const HeadsProblem& problem, std::span<const Linear> linears,
                               RowBatch batch, Stream stream)
    : transform_(lower(heads, batch.first)),
      saves_(saves ? HeadSaves{batch.of(saves->normalized), batch.of(saves->rstd)} : HeadSaves{}),
      problem_(problem),
      linears_(linears),
      batch_(batch),
      stream_(stream) {}

TransformHeadsParams HeadProjection::prepare_epilogue(void* angles) const {
  TransformHeadsParams epilogue{};
  epilogue.transform = transform_;
  epilogue.rstd = saves_.rstd;
  epilogue.angles = angles;
  epilogue.angle_blocks = angle_blocks(batch_.rows, problem_.period);
  epilogue.has_norm_biases =
      transform_.norms[kQuery].bias.size + transform_.norms[kKey].bias.size > 0;
  epilogue.saves = problem_.saves;
  for (std::size_t i = 0; i < linears_.size(); ++i) {
    const Linear& linear = linears_[i];
    epilogue.outputs[i] = tensor_map(batch_.of(linear.output), kWarpRows);
    epilogue.terms[i].offset = linear.bias.value_or(ConstVector{});
    epilogue.has_biases |= linear.bias.has_value();
    epilogue.linears[i] = heads_of(i);
    if (problem_.saves && has_heads(i)) {
      epilogue.normalized[i] = tensor_map(saves_of(heads_of(i)).normalized, kWarpRows);
    }
  }
  if (problem_.layout.rotary_size > 0) {
    check(launch_gather_angles({problem_.layout, transform_.tables, epilogue.angle_blocks, angles},
                               stream_),
          "launching the gathering of the angles");
  }
  return epilogue;
}

void HeadProjection::transform_outputs() const {
  StreamingHeadsParams pass{transform_, static_cast<int>(batch_.rows), {}, saves_};
  for (std::size_t i = 0; i < linears_.size() && has_heads(i); ++i) {
    const Matrix output = batch_.of(linears_[i].output);
    add_parts(pass, heads_of(i), output, {}, output);
  }
  check(launch_streaming_heads(pass, stream_), "launching the transform of the heads");
}

void HeadProjection::finish(std::size_t linear, const ConstMatrix& product) const {
  const LinearHeads heads = heads_of(linear);
  const Matrix output = batch_.of(linears_[linear].output);
  const ConstVector bias = linears_[linear].bias.value_or(ConstVector{});
  StreamingHeadsParams pass{transform_, static_cast<int>(batch_.rows), {}, saves_of(heads)};
  add_parts(pass, heads, product, bias, output);
  check(launch_streaming_heads(pass, stream_), "launching the transform of the heads");
  if (heads.key_end < output.columns) {
    const auto values = [&](const auto& view) {
      return columns_between(view, heads.key_end, output.columns);
    };
    check(launch_unfused_epilogue({.product = values(product),
                                   .terms = {.offset = values(bias)},
                                   .output = values(output)},
                                  stream_),
          "launching the bias of the values");
  }
}

LinearHeads HeadProjection::heads_of(std::size_t linear) const {
  std::int64_t first_column = 0;
  for (const Linear& earlier : linears_.first(linear)) {
    first_column += earlier.weight.rows;
  }
  return problem_.in_linear(first_column, linears_[linear].weight.rows);
}

HeadSaves HeadProjection::saves_of(const LinearHeads& heads) const {
  const std::int64_t size = problem_.layout.size;
  const std::int64_t end = heads.first_head + heads.key_end / size;
  return {columns_between(saves_.normalized, heads.first_head * size, end * size),
          columns_between(saves_.rstd, heads.first_head, end)};
}

}  // namespace freenorm::detail
