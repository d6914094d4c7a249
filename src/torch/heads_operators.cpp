// The CUDA kernels of the operators that python/freenorm/_reference/heads.py declares.
#include <array>
#include <span>

#include "host/heads/columns.h"
#include "host/heads/operation.h"
#include "host/norm_linear/operation.h"
#include "torch/binding.h"
#include "torch/stages.h"

namespace freenorm::detail {
namespace {

struct RotationStage {
  OptionalTensor cos;
  OptionalTensor sin;
  OptionalTensor positions;
  bool is_interleaved{};
  FREENORM_FIELDS(cos, sin, positions, is_interleaved)

  std::optional<Rope> lowered(Operands& operands) const {
    if (!cos || !sin) {
      return std::nullopt;
    }
    Rope rope{operands.matrix(*cos), operands.matrix(*sin), {}, is_interleaved};
    if (const auto indices = operands.offsets(positions)) {
      rope.positions = {indices->data, indices->type, indices->size};
    }
    return rope;
  }
};

struct HeadsStage {
  std::int64_t size{};
  std::int64_t query_heads{};
  std::int64_t key_heads{};
  bool is_joined{};
  NormStage query_norm;
  NormStage key_norm;
  RotationStage rotation;
  FREENORM_FIELDS(size, query_heads, key_heads, is_joined, query_norm, key_norm, rotation)

  HeadTransform lowered(Operands& operands) const {
    require(size > 0, "a head has no columns");
    HeadTransform heads{size, query_heads, key_heads, {}, rotation.lowered(operands)};
    if (query_norm.is_present) {
      const Norm query = query_norm.lowered(operands);
      const Norm key = key_norm.lowered(operands);
      heads.norm = {query.kind,
                    {query.weight, query.bias},
                    {key.weight, key.bias},
                    query.eps,
                    query.zero_centered};
    }
    return heads;
  }
};

struct NormLinearHeadsLink {
  LinearsStage linears;
  NormStage norm;
  HeadsStage heads;
  FREENORM_FIELDS(linears, norm, heads)
};

// Each result is a tensor of its own, so a joined weight becomes three linears.
std::vector<Linear> linears_of(const NormLinearHeadsLink& link, Operands& operands) {
  std::vector<Linear> linears;
  linears.reserve(link.linears.weights.size());
  for (std::size_t i = 0; i < link.linears.weights.size(); ++i) {
    linears.push_back({operands.weight(link.linears.weights[i]), link.linears.bias(operands, i)});
  }
  if (!link.heads.is_joined) {
    return linears;
  }
  const Linear joined = linears.at(0);
  const auto part = [&](std::int64_t first, std::int64_t end) {
    Linear linear{columns_between(joined.weight.transposed(), first, end).transposed()};
    if (joined.bias) {
      linear.bias = columns_between(*joined.bias, first, end);
    }
    return linear;
  };
  const std::int64_t query_end = link.heads.query_heads * link.heads.size;
  const std::int64_t key_end = query_end + link.heads.key_heads * link.heads.size;
  require(0 <= query_end && query_end <= key_end && key_end <= joined.weight.rows,
          "a joined weight lacks some of its heads");
  return {part(0, query_end), part(query_end, key_end), part(key_end, joined.weight.rows)};
}

void norm_linear_heads_operator(const ForwardArguments<NormLinearHeadsLink, bool>& in, Call& call,
                                LinearResults& results) {
  const NormLinearHeadsLink& link = in.link;
  const ScalarType dtype = link.linears.weights.at(0).scalar_type();
  const HeadTransform heads = link.heads.lowered(call);
  const auto heads_result = [&](Tensors& list, std::int64_t count) {
    return call.result_ending_in(list.emplace_back(), 1, {count, heads.head_size}, dtype);
  };
  std::vector<Linear> linears = linears_of(link, call);
  for (Linear& linear : linears) {
    linear.output = heads_result(results.outputs, linear.weight.rows / heads.head_size);
  }
  NormLinearArguments arguments{.x = call.matrix(in.x),
                                .norm = link.norm.lowered(call),
                                .linears = linears,
                                .request = request_of(in.request),
                                .skips_norm = !link.norm.is_present,
                                .sample_affine = link.norm.sample_affine(call)};
  if (heads.norm || heads.rope) {
    arguments.heads = heads;
  }
  if (in.saves) {
    const std::int64_t count = heads.query_heads + heads.key_heads;
    const Matrix normalized = heads_result(results.preactivations, count);
    arguments.head_saves = {
        normalized, call.result(results.preactivations.emplace_back(), count, ScalarType::Float)};
  }
  call.submit(arguments);
}

struct HeadGradDtypes {
  OptionalType query_gain, query_shift, key_gain, key_shift, sums;
  FREENORM_FIELDS(query_gain, query_shift, key_gain, key_shift, sums)
};

struct HeadGrads {
  Tensors products;
  OptionalTensor query_gain, query_shift, key_gain, key_shift, sums;
  FREENORM_FIELDS(products, query_gain, query_shift, key_gain, key_shift, sums)
};

struct HeadsBackward {
  Tensor grad_query;
  Tensors other_grads;
  HeadsStage heads;
  Tensors saved;
  HeadGradDtypes dtypes;
  FREENORM_FIELDS(grad_query, other_grads, heads, saved, dtypes)
};

void heads_backward_operator(const HeadsBackward& in, Call& call, HeadGrads& grads) {
  HeadsBackwardArguments arguments{.heads = in.heads.lowered(call)};
  const std::int64_t size = in.heads.size;
  const std::array parts{&arguments.query, &arguments.key, &arguments.value};
  const std::size_t count = 1 + in.other_grads.size();
  for (std::size_t i = 0; i < count; ++i) {
    parts.at(i)->grad_output = call.token_heads(i == 0 ? in.grad_query : in.other_grads[i - 1]);
  }
  const auto product = [&](std::int64_t columns) {
    return call.result_ending_in(grads.products.emplace_back(), 2, {columns},
                                 in.grad_query.scalar_type());
  };
  const std::int64_t columns = all_heads(arguments) * size;
  const Matrix joined = in.heads.is_joined ? product(columns) : Matrix{};
  std::int64_t first = 0;
  for (HeadGradient* part : std::span(parts).first(count)) {
    const std::int64_t width = part->grad_output.heads * size;
    part->grad_product =
        in.heads.is_joined ? columns_between(joined, first, first + width) : product(width);
    first += width;
  }
  if (!in.saved.empty()) {
    arguments.saves = {as_matrix(call.token_heads(in.saved[0], /*must_be_matrix=*/true)),
                       call.matrix(in.saved.at(1))};
  }
  arguments.grad_query_affine = {
      call.vector_result(grads.query_gain, size, in.dtypes.query_gain),
      call.vector_result(grads.query_shift, size, in.dtypes.query_shift)};
  arguments.grad_key_affine = {call.vector_result(grads.key_gain, size, in.dtypes.key_gain),
                               call.vector_result(grads.key_shift, size, in.dtypes.key_shift)};
  arguments.grad_bias = call.vector_result(grads.sums, columns, in.dtypes.sums);
  call.submit(arguments);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(freenorm, CUDA, library) {
  Binding<&norm_linear_heads_operator>::bind_with_planner(library, "norm_linear_heads");
  Binding<&heads_backward_operator>::bind(library, "heads_backward");
}

}  // namespace freenorm::detail
