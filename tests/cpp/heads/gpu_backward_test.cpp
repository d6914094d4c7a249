// heads_backward on a GPU: fp64 references, poisoned memory, guard bands.
#include <gtest/gtest.h>

#include "guarded_transform.h"

namespace freenorm {
namespace {

constexpr Entry<HeadsBackwardArguments> kHeadsBackward{plan_heads_backward, heads_backward};

// How the gradients lie in a matrix with a row for each head of each token.
enum class Order : std::uint8_t { kTokensFirst, kHeadsFirst, kOneForAll };

class GuardedBackward {
 public:
  GuardedBackward(const HeadSetting& setting, Order order, std::mt19937& random)
      : setting_(setting),
        order_(order),
        transform_(setting, random),
        grad_(setting.rows() * setting.all_heads(), size(), setting.margin, setting.dtype),
        normalized_(setting.rows(), setting.transformed_heads() * size(), setting.margin,
                    setting.dtype),
        rstd_(setting.rows(), setting.transformed_heads(), setting.margin, DType::kFloat32),
        grad_product_(setting.rows(), setting.all_heads() * size(), setting.margin, setting.dtype),
        grad_bias_(1, setting.all_heads() * size(), setting.margin, setting.table_dtype) {
    grad_.randomize(1, random);
    // The kernel normalizes these again, so they stand for products of `normalized / rstd`.
    normalized_.randomize(1, random);
    rstd_.fill([&](int, int) { return std::uniform_real_distribution(0.5, 50.0)(random); });
    grad_affines_.reserve(4);
    for (int i = 0; i < 4; ++i) {
      grad_affines_.emplace_back(1, size(), setting.margin, setting.table_dtype);
    }
  }

  void check() {
    SCOPED_TRACE(testing::Message() << setting_);
    kHeadsBackward.run_guarded(arguments());
    const Results exact = exact_results();
    auto next = exact.grad_product.begin();
    expect_matrix("grad_product", grad_product_, [&](int, int) { return *next++; });
    if (setting_.has_biases) {
      expect_vector("grad_bias", grad_bias_, exact.grad_bias);
    }
    for (int i = 0; setting_.norm && i < (setting_.has_biases ? 4 : 2); ++i) {
      expect_vector("an affine's gradient", grad_affines_[i], exact.grad_affines[i]);
    }
  }

  // Runs again, after `check`.
  void expect_the_same_sums() {
    const auto sums = [&] { return std::array{grad_bias_.bytes(), grad_affines_[0].bytes()}; };
    const auto before = sums();
    check();
    EXPECT_EQ(sums(), before);
  }

 private:
  struct Results {
    std::vector<Expected> grad_product;
    std::vector<Expected> grad_bias;
    std::vector<std::vector<Expected>> grad_affines;
  };

  [[nodiscard]] int size() const { return setting_.head_size; }

  // The rows of `grad_` from one entry of the batch, one token and one head to the next.
  [[nodiscard]] std::array<int, 3> steps() const {
    const int heads = setting_.all_heads();
    const int tokens = setting_.tokens;
    return order_ == Order::kTokensFirst  ? std::array{tokens * heads, heads, 1}
           : order_ == Order::kHeadsFirst ? std::array{tokens * heads, 1, tokens}
                                          : std::array{0, 0, 0};
  }

  [[nodiscard]] HeadGradient gradient(std::int64_t first_head, std::int64_t heads) const {
    const std::int64_t stride = grad_.view().row_stride;
    const auto [entry, token, head] = steps();
    const void* data = some_columns(grad_.view(), first_head * head * stride, size()).data;
    return {{data, setting_.dtype, setting_.batch, setting_.tokens, heads, size(), head * stride,
             token * stride, entry * stride},
            some_columns(grad_product_.view(), first_head * size(), heads * size())};
  }

  [[nodiscard]] HeadsBackwardArguments arguments() const {
    const auto [queries, keys, values] = setting_.heads;
    HeadsBackwardArguments all{.heads = transform_.view(),
                               .query = gradient(0, queries),
                               .key = gradient(queries, keys),
                               .value = gradient(queries + keys, values)};
    const auto if_biased = [&](const GuardedMatrix& sums) {
      return setting_.has_biases ? std::optional(sums.vector()) : std::nullopt;
    };
    all.grad_bias = if_biased(grad_bias_);
    if (setting_.norm) {
      all.saves = {normalized_.view(), rstd_.view()};
      all.grad_query_affine = {grad_affines_[0].vector(), if_biased(grad_affines_[2])};
      all.grad_key_affine = {grad_affines_[1].vector(), if_biased(grad_affines_[3])};
    }
    return all;
  }

  [[nodiscard]] Results exact_results() const {
    Results results{
        {}, std::vector<Expected>(grad_bias_.view().columns), {4, std::vector<Expected>(size())}};
    const auto [entry, token, head_step] = steps();
    for (int row = 0; row < setting_.rows(); ++row) {
      const Row saved = normalized_.row(row);
      const ExactAngles angles = transform_.angles(row);
      for (int head = 0; head < setting_.all_heads(); ++head) {
        const int kind = setting_.kind_of(head);
        Row grad = grad_.row(row / setting_.tokens * entry + row % setting_.tokens * token +
                             head * head_step);
        double slack = 4 * kFp32Error * largest_magnitude(grad);
        grad = kind < 2 ? angles.rotated(grad, -1) : grad;
        if (setting_.norm && kind < 2) {
          const Row product = standardized(setting_.head_of(saved, head), 0, 1 / rstd_(row, head));
          const ExactNorm norm = exact_norm(product, *setting_.norm);
          for (int i = 0; i < size(); ++i) {
            results.grad_affines[kind][i] += {grad[i] * norm.normalized[i], slack};
            results.grad_affines[2 + kind][i] += {grad[i], slack};
          }
          grad = exact_input_gradient(times(grad, transform_.gain(kind)), norm.normalized,
                                      norm.rstd, *setting_.norm);
          slack *= 4 * norm.rstd;
        }
        for (int i = 0; i < size(); ++i) {
          results.grad_product.push_back({grad[i], slack});
          results.grad_bias[head * size() + i] += {grad[i], slack};
        }
      }
    }
    return results;
  }

  HeadSetting setting_;
  Order order_;
  GuardedTransform transform_;
  GuardedMatrix grad_;
  GuardedMatrix normalized_;
  GuardedMatrix rstd_;
  GuardedMatrix grad_product_;
  GuardedMatrix grad_bias_;
  std::vector<GuardedMatrix> grad_affines_;  // The two weights', and then the two biases'.
};

class HeadsBackwardOnGpu : public OnGpu {};

TEST_F(HeadsBackwardOnGpu, RandomOptionsAgree) {
  constexpr std::array<std::pair<int, int>, 10> kSizes{{{64, 64},
                                                        {64, 16},
                                                        {128, 128},
                                                        {128, 0},
                                                        {256, 64},
                                                        {80, 32},
                                                        {72, 72},
                                                        {6, 4},
                                                        {528, 528},
                                                        {1048, 10}}};
  for (int trial = 0; trial < 40; ++trial) {
    const auto [size, rotary_size] = kSizes.at(trial % kSizes.size());
    HeadSetting setting = random_setting(size, rotary_size, random_);
    setting.tokens = 11;
    setting.margin = trial % 7 == 0 ? 1 : 8;
    GuardedBackward(setting, static_cast<Order>(trial % 3), random_).check();
  }
}

// There are more rows than stripes, and the last pass over the stripes is partial.
TEST_F(HeadsBackwardOnGpu, LongSumsAgreeAndRepeat) {
  GuardedBackward call({.norm = NormKind::kLayer, .has_biases = true, .tokens = 1001},
                       Order::kHeadsFirst, random_);
  call.check();
  call.expect_the_same_sums();
}

TEST_F(HeadsBackwardOnGpu, KeysNeedNoQueries) {
  GuardedBackward({.heads = {0, 3, 2}, .tokens = 11}, Order::kTokensFirst, random_).check();
}

TEST_F(HeadsBackwardOnGpu, PlainHeadsAreOnlyJoinedAndSummed) {
  const HeadSetting setting{.rotary_size = 0, .norm = {}, .has_biases = true, .tokens = 11};
  GuardedBackward(setting, Order::kHeadsFirst, random_).check();
}

TEST_F(HeadsBackwardOnGpu, NoRowsGiveSumsOfZero) {
  GuardedBackward({.has_biases = true, .batch = 0}, Order::kTokensFirst, random_).check();
}

}  // namespace
}  // namespace freenorm
