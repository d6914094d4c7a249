// Checks a HeadTransform, in norm_linear and in heads_backward.
#include "host/heads/operation.h"

namespace freenorm::detail {
namespace {

void validate_rope(const Rope& rope, std::int64_t head_size, std::int64_t rows,
                   const Checker& check) {
  const ConstMatrix& cos = rope.cos;
  check.matrix("cos", cos, cos.rows, cos.columns);
  require(0 < cos.columns && cos.columns <= head_size / 2, "cos has ", cos.columns,
          " columns; expected 1 to ", head_size / 2, ", which is half of head_size");
  check.matrix("sin", rope.sin, cos.rows, cos.columns);
  require_dtype("sin", rope.sin.dtype, "cos", cos.dtype);
  if (const auto& positions = rope.positions) {
    require(positions->type == IndexType::kInt32 || positions->type == IndexType::kInt64,
            "positions.type is ", static_cast<int>(positions->type), "; expected kInt32 or kInt64");
    check.memory("positions", positions->data, positions->type == IndexType::kInt32 ? 4 : 8,
                 positions->size);
  }
  const std::int64_t period = period_of(rope);
  require(rows == 0 ? period >= 0 : period > 0 && rows % period == 0,
          rope.positions ? "positions has size " : "cos has a row count of ", period,
          "; expected a divisor of the call's ", rows, " rows");
}

void validate_norm(const HeadNorm& norm, std::int64_t head_size, const Checker& check) {
  check.norm({.kind = norm.kind, .eps = norm.eps}, head_size);
  check.vector("norm.query.weight", norm.query.weight, head_size);
  check.vector("norm.query.bias", norm.query.bias, head_size);
  check.vector("norm.key.weight", norm.key.weight, head_size);
  check.vector("norm.key.bias", norm.key.bias, head_size);
}

void validate_transform(const HeadTransform& heads, std::int64_t rows, const Checker& check) {
  const std::int64_t size = heads.head_size;
  require(0 < size && size <= kMaxHeadSize && size % 2 == 0, "heads.head_size is ", size,
          "; expected an even number from 2 to ", kMaxHeadSize);
  const std::int64_t most = kMaxExtent / size;
  require(0 <= heads.query_heads && heads.query_heads <= most, "heads.query_heads is ",
          heads.query_heads, "; expected 0 to ", most);
  const std::int64_t fewest = heads.query_heads == 0 ? 1 : 0;
  require(fewest <= heads.key_heads && heads.key_heads <= most - heads.query_heads,
          "heads.key_heads is ", heads.key_heads, "; expected ", fewest, " to ",
          most - heads.query_heads);
  if (heads.norm) {
    with_prefix([&] { validate_norm(*heads.norm, size, check); }, "heads.");
  }
  if (heads.rope) {
    with_prefix([&] { validate_rope(*heads.rope, size, rows, check); }, "heads.rope.");
  }
}

void validate_saves(const ConstHeadSaves& saves, const HeadTransform& heads, std::int64_t rows,
                    DType dtype, const Checker& check) {
  const std::int64_t count = heads.query_heads + heads.key_heads;
  check.matrix("normalized", saves.normalized, rows, count * heads.head_size);
  require_dtype("normalized", saves.normalized.dtype, "the products", dtype);
  check.matrix("rstd", saves.rstd, rows, count);
  require_fp32("rstd", saves.rstd.dtype);
}

// Checks that the columns from `first` to before `end` lie in one linear.
void require_in_one_linear(const char* name, std::int64_t count, std::int64_t first,
                           std::int64_t end, std::span<const Linear> linears) {
  std::int64_t linear_end = 0;
  for (auto linear = linears.begin(); linear != linears.end() && linear_end <= first; ++linear) {
    linear_end += linear->weight.rows;
  }
  require(end <= linear_end, name, " is ", count, ", which takes ", end - first,
          " columns; expected at most the ", linear_end - first, " that are left in one linear");
}

void validate_gradient(const HeadGradient& gradient, std::int64_t heads, std::int64_t head_size,
                       const Matrix& model, const Checker& check) {
  const ConstHeads& grad = gradient.grad_output;
  require(grad.heads == heads, "grad_output has ", grad.heads, " heads; expected ", heads);
  if (heads == 0) {
    return;
  }
  validate_extents("grad_output", grad.batch, grad.tokens);
  require(grad.batch * grad.tokens == model.rows && grad.head_size == head_size,
          "grad_output has shape [", grad.batch, ", ", grad.tokens, ", ", heads, ", ",
          grad.head_size, "]; expected ", model.rows, " tokens in all, and heads of ", head_size);
  require(grad.batch_stride >= 0 && grad.token_stride >= 0 && grad.head_stride >= 0,
          "grad_output has strides (", grad.batch_stride, ", ", grad.token_stride, ", ",
          grad.head_stride, ", 1); expected none that is negative");
  check.memory("grad_output", grad.data, grad.dtype, model.rows);
  require_half("grad_output", grad.dtype);
  check.matrix("grad_product", gradient.grad_product, model.rows, heads * head_size);
  require_dtype("grad_product", gradient.grad_product.dtype, "grad_output", grad.dtype);
  require_dtype("grad_product", gradient.grad_product.dtype, "the first", model.dtype);
}

void validate_affine_gradients(const HeadAffineGradients& gradients, const HeadTransform& heads,
                               const Checker& check) {
  check.vector("weight", gradients.weight, heads.head_size);
  check.vector("bias", gradients.bias, heads.head_size);
  require(heads.norm || !(gradients.weight || gradients.bias), gradients.weight ? "weight" : "bias",
          " is present; expected none, as the heads have no norm");
}

}  // namespace

void validate_heads(const NormLinearArguments& arguments, const Checker& check) {
  require(!arguments.head_saves || (arguments.heads && arguments.heads->norm),
          "head_saves is present; expected none, as the heads have no norm");
  if (!arguments.heads) {
    return;
  }
  const HeadTransform& heads = *arguments.heads;
  const Linear& first = arguments.linears.front();
  require(arguments.activation == Activation::kNone && !arguments.is_gated && !arguments.residual &&
              !first.terms,
          "heads is present; expected no activation, gate, residual or folded linear with it");
  validate_transform(heads, arguments.x.rows, check);
  require(heads.norm || heads.rope, "heads has neither a norm nor a rope; expected at least one");
  const std::int64_t query_end = heads.query_heads * heads.head_size;
  require_in_one_linear("heads.query_heads", heads.query_heads, 0, query_end, arguments.linears);
  require_in_one_linear("heads.key_heads", heads.key_heads, query_end,
                        query_end + heads.key_heads * heads.head_size, arguments.linears);
  if (const auto& saves = arguments.head_saves) {
    with_prefix(
        [&] {
          validate_saves({saves->normalized, saves->rstd}, heads, arguments.x.rows,
                         first.weight.dtype, check);
        },
        "head_saves.");
  }
}

void validate(const HeadsBackwardArguments& arguments, Purpose purpose) {
  const Checker check(purpose);
  const HeadTransform& heads = arguments.heads;
  const Matrix& model = first_product(arguments);
  validate_transform(heads, model.rows, check);
  const auto gradient = [&](const char* prefix, const HeadGradient& each, std::int64_t count) {
    with_prefix([&] { validate_gradient(each, count, heads.head_size, model, check); }, prefix);
  };
  gradient("query.", arguments.query, heads.query_heads);
  gradient("key.", arguments.key, heads.key_heads);
  const std::int64_t value_heads = arguments.value.grad_output.heads;
  const std::int64_t most = kMaxExtent / heads.head_size - heads.query_heads - heads.key_heads;
  require(0 <= value_heads && value_heads <= most, "value.grad_output has ", value_heads,
          " heads; expected 0 to ", most);
  gradient("value.", arguments.value, value_heads);
  require(arguments.saves.has_value() == heads.norm.has_value(), "saves is ",
          arguments.saves ? "present" : "absent", "; expected it exactly if the heads have a norm");
  if (arguments.saves) {
    with_prefix([&] { validate_saves(*arguments.saves, heads, model.rows, model.dtype, check); },
                "saves.");
  }
  with_prefix([&] { validate_affine_gradients(arguments.grad_query_affine, heads, check); },
              "grad_query_affine.");
  with_prefix([&] { validate_affine_gradients(arguments.grad_key_affine, heads, check); },
              "grad_key_affine.");
  check.vector("grad_bias", arguments.grad_bias, all_heads(arguments) * heads.head_size);
}

}  // namespace freenorm::detail
