// Checks of the attention operations' arguments.
#include <algorithm>
#include <array>
#include <ostream>

#include "attention/masks/block_mask.h"
#include "host/attention/operation.h"

namespace freenorm::detail {
namespace {

constexpr int kMaskAlignment = 16;

struct Shape {
  std::array<std::int64_t, 4> extents;

  static Shape of(const ConstHeads& view) {
    return {{view.batch, view.tokens, view.heads, view.head_size}};
  }

  static Shape of(const MaskShape& shape) {
    return {{shape.batch, shape.heads, shape.queries, shape.keys}};
  }

  bool operator==(const Shape&) const = default;

  friend std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
    const auto [batch, tokens, heads, head_size] = shape.extents;
    return stream << "[" << batch << ", " << tokens << ", " << heads << ", " << head_size << "]";
  }
};

bool is_empty(const ConstHeads& view) { return std::ranges::min(Shape::of(view).extents) == 0; }

// Whether a dimension spans few enough elements that no sum of offsets overflows.
bool is_within(std::int64_t extent, std::int64_t stride) {
  return extent <= 1 || (0 <= stride && stride < (std::int64_t{1} << 60) / extent);
}

// Without overlap, each dimension's stride is at least the span of all dimensions with smaller
// strides.
bool has_overlap(const ConstHeads& view) {
  std::array<std::array<std::int64_t, 2>, 3> dimensions{{{view.head_stride, view.heads},
                                                         {view.token_stride, view.tokens},
                                                         {view.batch_stride, view.batch}}};
  std::ranges::sort(dimensions);
  std::int64_t span = view.head_size;
  for (const auto [stride, extent] : dimensions) {
    if (extent > 1 && stride < span) {
      return true;
    }
    span += (extent - 1) * stride;
  }
  return false;
}

class AttentionChecker : public Checker {
 public:
  AttentionChecker(Purpose purpose, DType dtype) : Checker(purpose), dtype_(dtype) {}

  void input(const char* name, const ConstHeads& view, const Shape& expected) const {
    const Shape shape = Shape::of(view);
    require(shape == expected, name, " has shape ", shape, "; expected ", expected);
    require(std::ranges::min(shape.extents) >= 0 && std::ranges::max(shape.extents) <= kMaxExtent &&
                view.batch * view.tokens <= kMaxExtent,
            name, " has shape ", shape, "; expected extents, and tokens in all, from 0 to ",
            kMaxExtent);
    require(is_within(view.batch, view.batch_stride) && is_within(view.tokens, view.token_stride) &&
                is_within(view.heads, view.head_stride),
            name, " has strides (", view.batch_stride, ", ", view.token_stride, ", ",
            view.head_stride, ", 1); expected none that is negative, or that spans 2^60 elements");
    memory(name, view.data, view.dtype, is_empty(view) ? 0 : 1);
    require_half(name, view.dtype);
    require_dtype(name, view.dtype, "q", dtype_);
  }

  void result(const char* name, const std::optional<Heads>& view, const ConstHeads& like) const {
    if (view) {
      input(name, *view, Shape::of(like));
      require(is_empty(*view) || !has_overlap(*view), name, " has strides (", view->batch_stride,
              ", ", view->token_stride, ", ", view->head_stride,
              ", 1); expected elements that do not overlap");
    }
  }

  void inputs(const AttentionInputs& inputs) const {
    const ConstHeads& q = inputs.q;
    const ConstHeads& k = inputs.k;
    input("q", q, {{inputs.q_offsets ? 1 : q.batch, q.tokens, q.heads, q.head_size}});
    const std::int64_t sequences =
        inputs.q_offsets ? count_sequences("q_offsets", *inputs.q_offsets) : q.batch;
    if (inputs.k_offsets) {
      require(count_sequences("k_offsets", *inputs.k_offsets) == sequences, "k_offsets has size ",
              inputs.k_offsets->size, "; expected ", sequences + 1);
    }
    const bool divides = k.heads > 0 && q.heads % k.heads == 0;
    input("k", k,
          {{inputs.k_offsets ? 1 : sequences, k.tokens, divides ? k.heads : q.heads, q.head_size}});
    input("v", inputs.v, Shape::of(k));
    require_known(inputs.activation);
    require(!inputs.softmax || inputs.activation == Activation::kNone, "activation is ",
            static_cast<int>(inputs.activation), "; expected kNone, with softmax");
    require(std::min(inputs.window.left, inputs.window.right) >= Window::kUnbounded, "window is (",
            inputs.window.left, ", ", inputs.window.right,
            "); expected sides of -1 (unbounded) or more");
    require(std::isfinite(inputs.scale.value_or(0)), "scale is ", inputs.scale.value_or(0),
            "; expected a finite number");
    dropout(inputs.dropout);
    if (inputs.mask) {
      mask(*inputs.mask, inputs);
    }
  }

  void norms(const AttentionNorms& norms, const ConstHeads& q) const {
    if (norms.pre_norm) {
      norm(*norms.pre_norm, q.heads * q.head_size, "pre_");
    }
    if (norms.post_norm) {
      norm(*norms.post_norm, q.heads * q.head_size, "post_");
      require(norms.post_norm->kind == NormKind::kRms, "post_norm.kind is kLayer; expected kRms");
      require(!norms.post_norm->bias, "post_norm.bias is present; expected none");
    }
  }

 private:
  void mask(const ReducedMask& mask, const AttentionInputs& inputs) const {
    require(!inputs.q_offsets && !inputs.k_offsets, "mask is present; expected none, with offsets");
    validate(mask.shape);
    const ConstHeads& q = inputs.q;
    const auto fits = [](std::int64_t size, std::int64_t all) { return size == 1 || size == all; };
    require(fits(mask.shape.batch, q.batch) && fits(mask.shape.heads, q.heads) &&
                fits(mask.shape.queries, q.tokens) && mask.shape.keys == inputs.k.tokens,
            "mask has shape ", Shape::of(mask.shape), "; expected ",
            Shape{{q.batch, q.heads, q.tokens, inputs.k.tokens}},
            ", where all but the last size may be 1");
    memory("mask", mask.data, kMaskAlignment, detail::is_empty(mask.shape) ? 0 : 1);
  }

  [[nodiscard]] std::int64_t count_sequences(const char* name, const Offsets& offsets) const {
    require(offsets.type <= IndexType::kInt64, name, ".type is ", static_cast<int>(offsets.type),
            "; expected kInt32 or kInt64");
    require(offsets.size > 0, name, " has size ", offsets.size, "; expected at least 1");
    require(offsets.size <= kMaxExtent + 1, name, " has size ", offsets.size, "; expected at most ",
            kMaxExtent + 1);
    memory(name, offsets.data, offsets.type == IndexType::kInt32 ? 4 : 8, offsets.size);
    return offsets.size - 1;
  }

  DType dtype_;
};

void require_only_with(const char* name, bool is_present, const char* owner, bool has_owner) {
  require(!is_present || has_owner, name, " is present; expected it only with ", owner);
}

}  // namespace

void validate(const MaskShape& shape) {
  const Shape given = Shape::of(shape);
  require(std::ranges::min(given.extents) >= 0 && std::ranges::max(given.extents) <= kMaxLength,
          "mask has shape ", given, "; expected extents from 0 to ", kMaxLength);
  const auto blocks = [](std::int64_t size) {
    return static_cast<double>(ceil_div<std::int64_t>(size, kWorkTileRows) + 1);
  };
  require(static_cast<double>(shape.batch * std::max<std::int64_t>(shape.heads, 1)) *
                  blocks(shape.queries) * blocks(shape.keys) <=
              kMaxExtent,
          "mask has shape ", given, "; expected fewer than 2^31 blocks of 128 x 128");
}

void validate(const AttentionMask& mask, const void* reduced) {
  const MaskShape& shape = mask.shape;
  validate(shape);
  require(is_within(shape.batch, mask.batch_stride) && is_within(shape.heads, mask.head_stride) &&
              is_within(shape.queries, mask.query_stride) && is_within(shape.keys, mask.key_stride),
          "mask has strides (", mask.batch_stride, ", ", mask.head_stride, ", ", mask.query_stride,
          ", ", mask.key_stride, "); expected none that is negative, or that spans 2^60 elements");
  const Checker check(Purpose::kRun);
  check.memory("mask", mask.data, 1, is_empty(shape) ? 0 : 1);
  check.memory("reduced", reduced, kMaskAlignment, is_empty(shape) ? 0 : 1);
}

void validate(const FlashNormAttentionArguments& arguments, Purpose purpose) {
  const ConstHeads& q = arguments.inputs.q;
  const AttentionChecker check(purpose, q.dtype);
  check.inputs(arguments.inputs);
  check.result("output", arguments.output, q);
  check.norms(arguments.norms, q);

  const bool has_pre_norm = arguments.norms.pre_norm.has_value();
  const bool has_post_norm = arguments.norms.post_norm.has_value();
  const auto statistic = [&](const char* name, const std::optional<Vector>& values,
                             const char* norm, bool has_norm) {
    require_only_with(name, values.has_value(), norm, has_norm);
    check.fp32_vector(name, values, q.batch * q.tokens);
  };
  require_only_with("normalized", arguments.normalized.has_value(), "post_norm", has_post_norm);
  check.result("normalized", arguments.normalized, q);
  statistic("pre_mean", arguments.pre_mean, "pre_norm", has_pre_norm);
  statistic("pre_rstd", arguments.pre_rstd, "pre_norm", has_pre_norm);
  statistic("post_rstd", arguments.post_rstd, "post_norm", has_post_norm);

  const bool softmax = arguments.inputs.softmax;
  require_only_with("attended", arguments.attended.has_value(), "softmax", softmax);
  check.result("attended", arguments.attended, q);
  require_only_with("log_sums", arguments.log_sums.has_value(), "softmax", softmax);
  check.fp32_vector("log_sums", arguments.log_sums, q.batch * q.tokens * q.heads);
}

void validate(const FlashNormAttentionBackwardArguments& arguments, Purpose purpose) {
  const ConstHeads& q = arguments.inputs.q;
  const AttentionChecker check(purpose, q.dtype);
  check.inputs(arguments.inputs);
  check.norms(arguments.norms, q);
  check.input("grad_output", arguments.grad_output, Shape::of(q));
  check.result("gradients.q", arguments.gradients.q, q);
  check.result("gradients.k", arguments.gradients.k, arguments.inputs.k);
  check.result("gradients.v", arguments.gradients.v, arguments.inputs.v);

  const std::optional<Norm>& pre_norm = arguments.norms.pre_norm;
  const bool has_post_norm = arguments.norms.post_norm.has_value();
  const auto saved = [&](const char* name, bool is_present, const char* norm, bool has_norm) {
    require_only_with(name, is_present, norm, has_norm);
    require(is_present || !has_norm, name, " is absent; expected it, with ", norm);
  };
  const auto statistic = [&](const char* name, const std::optional<ConstVector>& values,
                             const char* norm, bool has_norm) {
    saved(name, values.has_value(), norm, has_norm);
    check.fp32_vector(name, values, q.batch * q.tokens);
  };
  saved("normalized", arguments.normalized.has_value(), "post_norm", has_post_norm);
  check.input("normalized", arguments.normalized.value_or(q), Shape::of(q));
  const bool takes_mean = pre_norm && (pre_norm->kind == NormKind::kLayer || arguments.pre_mean);
  statistic("pre_mean", arguments.pre_mean, "pre_norm", takes_mean);
  statistic("pre_rstd", arguments.pre_rstd, "pre_norm", pre_norm.has_value());
  statistic("post_rstd", arguments.post_rstd, "post_norm", has_post_norm);
  saved("attended", arguments.attended.has_value(), "softmax", arguments.inputs.softmax);
  check.input("attended", arguments.attended.value_or(q), Shape::of(q));
  saved("log_sums", arguments.log_sums.has_value(), "softmax", arguments.inputs.softmax);
  check.fp32_vector("log_sums", arguments.log_sums, q.batch * q.tokens * q.heads);

  const auto parameter = [&](const char* name, const std::optional<Vector>& gradient,
                             const char* norm, bool has_norm) {
    require_only_with(name, gradient.has_value(), norm, has_norm);
    check.vector(name, gradient, q.heads * q.head_size);
  };
  parameter("grad_pre_norm_weight", arguments.grad_pre_norm_weight, "pre_norm",
            pre_norm.has_value());
  parameter("grad_pre_norm_bias", arguments.grad_pre_norm_bias, "pre_norm", pre_norm.has_value());
  parameter("grad_post_norm_weight", arguments.grad_post_norm_weight, "post_norm", has_post_norm);
}

}  // namespace freenorm::detail
