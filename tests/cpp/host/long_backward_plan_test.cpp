// The launches of the long-KV backward pass add up to the wanted gradients, and none is wasted.
#include "host/attention/planning/long_backward_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <string>

#include "attention_arguments.h"
#include "attention_verdicts.h"
#include "symbolic_memory.h"

namespace freenorm::detail {
namespace {

using Call = FlashNormAttentionBackwardArguments;

alignas(Workspace::kAlignment) std::array<std::byte, 1 << 17> workspace;
// So that each of the caller's tensors has an address of its own.
alignas(Workspace::kAlignment) std::array<std::array<std::byte, 16>, 4> addresses;

bool needs_grad_n(const Call& call) {
  return call.gradients.q || call.grad_pre_norm_weight || call.grad_pre_norm_bias;
}

// Follows a plan's launches in order.
class DryRun {
 public:
  DryRun(const Call& call, GradN grad_n) : call_(call), grad_n_(grad_n) {
    memory_.declare(call.inputs.q, "q");
    memory_.declare(call.grad_output, "dy");
    if (call.normalized) {
      memory_.declare(*call.normalized, "normalized");
    }
    if (call.gradients.q) {
      memory_.declare(*call.gradients.q, "garbage");
    }
  }

  void check() {
    ASSERT_LE(plan_.workspace_bytes, workspace.size());
    ASSERT_EQ(plan_.workspace_bytes,
              long_backward_plan(call_, grad_n_, kH200, nullptr).workspace_bytes);
    ASSERT_EQ(plan_.attention.has_value(),
              needs_grad_n(call_) || call_.gradients.k || call_.gradients.v);
    ASSERT_EQ(plan_.dots.has_value(),
              call_.inputs.softmax && (needs_grad_n(call_) || call_.gradients.k));
    std::ranges::for_each(plan_.copies, [&](const HeadSum& copy) { add(copy); });
    if (plan_.pre_norm) {
      memory_.write(plan_.pre_norm->output, "pre(" + memory_.read(plan_.pre_norm->x) + ")");
    }
    const std::string of_post_norm = through_norm("post'", plan_.post_norm_backward);
    if (plan_.attention) {
      attend(*plan_.attention);
    }
    const std::string of_pre_norm = through_norm("pre'", plan_.pre_norm_backward);
    if (plan_.to_grad_q) {
      add(*plan_.to_grad_q);
    }

    EXPECT_EQ(of_post_norm, call_.grad_post_norm_weight ? grad_z() + " for the weight" : "");
    EXPECT_EQ(of_pre_norm, (call_.grad_pre_norm_weight ? through_pre() + " for the weight" : "") +
                               (call_.grad_pre_norm_bias ? through_pre() + " for the bias" : ""));
    if (call_.gradients.q) {
      EXPECT_EQ(memory_.read(*call_.gradients.q),
                through_pre() + (call_.norms.outer_residual ? " + dy" : ""));
    }
    memory_.expect_no_waste();
  }

 private:
  // The formulas that the launches should arrive at.
  [[nodiscard]] std::string grad_z() const {
    return call_.norms.post_norm ? "post'(dy, normalized)" : "dy";
  }
  [[nodiscard]] std::string of_attention() const {
    return (call_.norms.pre_norm ? "gdpa'(pre(q), " : "gdpa'(q, ") + grad_z() + ")";
  }
  [[nodiscard]] std::string through_pre() const {
    const std::string grad_n =
        (call_.norms.inner_residual ? grad_z() : "0") + " + " + of_attention();
    return call_.norms.pre_norm ? "pre'(" + grad_n + ", q)" : grad_n;
  }

  void add(const HeadSum& launch) {
    const std::string addend = launch.b.data != nullptr ? " + " + memory_.read(launch.b) : "";
    memory_.write(launch.sum, memory_.read(launch.a) + addend);
  }

  // Returns what the parameters' gradients come from.
  std::string through_norm(const std::string& name,
                           const std::optional<NormBackwardLaunch>& launch) {
    if (!launch) {
      return "";
    }
    const NormalizeBackwardArguments& arguments = launch->arguments;
    EXPECT_EQ(arguments.mean.has_value(), arguments.norm.kind == NormKind::kLayer);
    EXPECT_EQ(arguments.rstd.size, arguments.x.rows);
    EXPECT_GE(launch->workspace.bytes, launch->config.plan.workspace_bytes);
    memory_.claim(launch->workspace.data, launch->workspace.bytes);
    const std::string formula =
        name + "(" + memory_.read(arguments.grad_output) + ", " + memory_.read(arguments.x) + ")";
    const std::string addend = arguments.grad_sum ? " + " + memory_.read(*arguments.grad_sum) : "";
    for (const auto& result : {arguments.grad_input, arguments.grad_input_copy}) {
      if (result) {
        memory_.write(*result, formula + addend);
      }
    }
    std::string sums = (arguments.grad_norm_weight ? formula + " for the weight" : "") +
                       (arguments.grad_norm_bias ? formula + " for the bias" : "");
    EXPECT_TRUE(arguments.grad_input || !sums.empty()) << formula << " has no result";
    return sums;
  }

  // How many of these bytes are cleared before the attention kernel runs.
  [[nodiscard]] std::size_t cleared(const void* data, std::size_t bytes) const {
    const auto* zeroed = static_cast<const std::byte*>(plan_.zeroed.data);
    const auto* begin = static_cast<const std::byte*>(data);
    const auto* end = std::min(begin + bytes, zeroed + plan_.zeroed.bytes);
    return std::max<std::ptrdiff_t>(end - std::max(begin, zeroed), 0);
  }

  void claim_counters(const int* counters, std::int64_t count) {
    memory_.claim(counters, count * sizeof(int));
    EXPECT_EQ(cleared(counters, count * sizeof(int)), count * sizeof(int));
  }

  void attend(const LongBackwardPlan::Attention& launch) {
    const ConstHeads& q = call_.inputs.q;
    if (plan_.dots) {
      memory_.claim(*plan_.dots, q.batch * q.tokens * q.heads * sizeof(float));
    }
    const bool sums = needs_grad_n(call_) && grad_n_ == GradN::kSummed;
    ASSERT_EQ(launch.progress != nullptr, sums && call_.deterministic);
    if (launch.progress != nullptr) {
      claim_counters(launch.progress,
                     backward_work_tiles(call_.inputs).capacity() * kLongWarpGroups);
    }
    for (const ConstHeads& operand : {launch.n, launch.grad_z}) {
      EXPECT_EQ(cleared(operand.data, 1), 0);
    }
    EXPECT_EQ("gdpa'(" + memory_.read(launch.n) + ", " + memory_.read(launch.grad_z) + ")",
              of_attention());
    ASSERT_EQ(launch.grad_n.has_value(), sums);
    ASSERT_EQ(launch.whole_grad_n.has_value(), needs_grad_n(call_) && !sums);
    if (launch.grad_n) {
      add_to_grad_n(*launch.grad_n);
    } else if (launch.whole_grad_n) {
      memory_.write(*launch.whole_grad_n,
                    (call_.norms.inner_residual ? grad_z() : "0") + " + " + of_attention());
    }
  }

  void add_to_grad_n(Matrix grad_n) {
    const std::size_t row_bytes = grad_n.row_stride * sizeof(float);
    memory_.claim(grad_n.data, kSpareRows * row_bytes);
    grad_n.data = static_cast<std::byte*>(grad_n.data) + kSpareRows * row_bytes;
    grad_n.rows -= kSpareRows;
    if (const std::size_t bytes = grad_n.rows * row_bytes; cleared(grad_n.data, bytes) > 0) {
      memory_.write(grad_n, cleared(grad_n.data, bytes) == bytes ? "0" : "garbage");
    }
    memory_.write(grad_n, memory_.read(grad_n) + " + " + of_attention());
  }

  const Call& call_;
  GradN grad_n_;
  LongBackwardPlan plan_ = long_backward_plan(call_, grad_n_, kH200, workspace.data());
  SymbolicMemory memory_{
      std::span(workspace).first(std::min(plan_.workspace_bytes, workspace.size())),
      call_.inputs.q.head_size};
};

enum class Layout : std::uint8_t { kCompact, kSpacedTokens, kSpacedEntries, kHeadsFirst };

Heads laid_out(Layout layout, const ConstHeads& like, int address) {
  Heads view{&addresses[address], like.dtype, like.batch, like.tokens, like.heads, like.head_size};
  if (layout == Layout::kSpacedTokens) {
    view.token_stride += 8;
    view.batch_stride = view.tokens * view.token_stride;
  } else if (layout == Layout::kSpacedEntries) {
    view.batch_stride += 8;
  } else if (layout == Layout::kHeadsFirst) {
    view.token_stride = view.head_size;
    view.head_stride = view.tokens * view.head_size;
  }
  return view;
}

// Of q, grad_output, normalized and grad_q.
Call call_with(AttentionExtents extents, const std::array<Layout, 4>& layouts) {
  extents.head_size = 64;
  Call call = attention_backward_arguments(extents);
  const ConstHeads q = call.inputs.q = laid_out(layouts[0], call.inputs.q, 0);
  call.grad_output = laid_out(layouts[1], q, 1);
  call.normalized = laid_out(layouts[2], q, 2);
  call.gradients.q = laid_out(layouts[3], q, 3);
  return call;
}

// A bit of `parts` keeps each of the two norms and the two residuals, and one of `wanted` each
// gradient.
void keep_only(Call& call, int parts, int wanted) {
  if ((parts & 1) == 0) {
    remove_pre_norm(call);
  }
  if ((parts & 2) == 0) {
    remove_post_norm(call);
  }
  call.norms.inner_residual = (parts & 4) != 0;
  call.norms.outer_residual = (parts & 8) != 0;
  keep_gradients(call, wanted);
}

TEST(LongBackwardPlan, GiveAnyGradientsWithAnyNormsInAnyLayout) {
  std::mt19937 random(0);
  const auto flip = [&] { return random() % 2 == 0; };
  for (int combination = 0; combination < 16 * 16 * 64; ++combination) {
    SCOPED_TRACE(testing::Message() << "combination " << combination);
    std::array<Layout, 4> layouts{};
    for (int tensor = 0; tensor < 4; ++tensor) {
      layouts[tensor] = static_cast<Layout>((combination >> tensor & 1) * 2 + (flip() ? 1 : 0));
    }
    Call call = call_with({.sequences = 2,
                           .tokens = random() % 8 == 0 ? 1 : 3,
                           .heads = random() % 8 == 0 ? 1 : 2,
                           .keys = flip() ? 20 : 5000,
                           .is_varlen = random() % 4 == 0,
                           .has_packed_keys = flip(),
                           .softmax = flip()},
                          layouts);
    call.norms.pre_norm = Norm{flip() ? NormKind::kLayer : NormKind::kRms};
    call.deterministic = flip();
    keep_only(call, combination / 16 % 16, combination / 256);
    ASSERT_EQ(complaint_about(call), "");
    DryRun(call, GradN::kSummed).check();
    DryRun(call, GradN::kWhole).check();
    ASSERT_FALSE(HasFailure());
  }
}

TEST(LongBackwardPlan, CopyOnlyWhatIsNoMatrix) {
  const auto extra_launches = [](const AttentionExtents& extents, Layout layout) {
    const Call call = call_with(extents, {layout, layout, layout, layout});
    const LongBackwardPlan plan = long_backward_plan(call, GradN::kSummed, kH200, nullptr);
    return plan.copies.size() + (plan.to_grad_q ? 1 : 0);
  };
  EXPECT_EQ(extra_launches({}, Layout::kCompact), 0);
  EXPECT_EQ(extra_launches({}, Layout::kSpacedTokens), 0);
  EXPECT_EQ(extra_launches({}, Layout::kSpacedEntries), 4);
  EXPECT_EQ(extra_launches({}, Layout::kHeadsFirst), 4);
  EXPECT_EQ(extra_launches({.sequences = 1}, Layout::kSpacedEntries), 0);
  EXPECT_EQ(extra_launches({.tokens = 1}, Layout::kSpacedEntries), 0);
  EXPECT_EQ(extra_launches({.heads = 1}, Layout::kHeadsFirst), 0);
}

TEST(LongBackwardPlan, TakeInputsThatRepeatTheirElements) {
  for (const int tokens : {1, 3}) {
    Call call = call_with({.tokens = tokens}, {});
    call.inputs.q.batch_stride = call.grad_output.batch_stride = call.grad_output.token_stride = 0;
    DryRun(call, GradN::kSummed).check();
    DryRun(call, GradN::kWhole).check();
  }
}

}  // namespace
}  // namespace freenorm::detail
