// norm_linear with heads on a GPU: fp64 references, poisoned memory, guard bands.
#include <gtest/gtest.h>

#include "guarded_transform.h"

namespace freenorm {
namespace {

constexpr Entry<NormLinearArguments> kNormLinear{plan_norm_linear, norm_linear};

// With so few SMs, each CTA has several tiles.
constexpr PlanRequest kPingPong{.path = Path::kUnfused, .tile_rows = 192, .sm_count = 2};
constexpr PlanRequest kInterleaved{.path = Path::kUnfused, .tile_rows = 128, .sm_count = 2};
constexpr PlanRequest kCublas{.path = Path::kUnfused};
constexpr PlanRequest kDecode{.path = Path::kDecode};

// The linears are rows of one weight, and write columns of one output. So a store past the end of
// one linear would land in the next.
class GuardedProjection {
 public:
  GuardedProjection(const HeadSetting& setting, int k, std::mt19937& random)
      : transform(setting, random),
        x(setting.rows(), k, 8, setting.dtype),
        weight(setting.all_heads() * setting.head_size, k, 8, setting.dtype),
        bias(1, setting.all_heads() * setting.head_size, setting.margin, setting.dtype),
        setting_(setting),
        output_(matrix(setting.all_heads() * setting.head_size, setting.dtype)),
        normalized_(matrix(setting.transformed_heads() * setting.head_size, setting.dtype)),
        rstd_(matrix(setting.transformed_heads(), DType::kFloat32)) {
    // These have so few bits that every product is exact in fp32.
    const auto eighths = [&](int, int) { return (static_cast<int>(random() % 17) - 8) / 8.0; };
    x.fill(eighths);
    weight.fill(eighths);
    bias.fill([&](int, int) { return setting.has_biases ? 4 * eighths(0, 0) : 0; });
  }

  void check(const PlanRequest& request, Launch launch = Launch::kDirectly) {
    SCOPED_TRACE(testing::Message() << setting_);
    const std::vector<Linear> layers = linears();
    NormLinearArguments arguments{.x = x.view(),
                                  .linears = layers,
                                  .request = request,
                                  .skips_norm = true,
                                  .heads = transform.view()};
    if (setting_.norm && saves) {
      arguments.head_saves = {normalized_.view(), rstd_.view()};
    }
    Plan plan;
    ASSERT_EQ(plan_norm_linear(arguments, plan).message, "");
    ASSERT_EQ(plan.tile_rows, request.path == Path::kDecode ? 64 : request.tile_rows);
    kNormLinear.run_guarded(arguments, launch);
    const Results exact = exact_results(request.path == Path::kDecode ||
                                        (request == kCublas && setting_.dtype == DType::kBFloat16));
    expect("output", output_, exact.output);
    if (arguments.head_saves) {
      expect("normalized", normalized_, exact.normalized);
      expect("rstd", rstd_, exact.rstd);
    }
  }

  GuardedTransform transform;
  GuardedMatrix x;
  GuardedMatrix weight;
  GuardedMatrix bias;
  bool saves = true;

 private:
  // Each has its matrix's elements in order.
  struct Results {
    std::vector<Expected> output;
    std::vector<Expected> normalized;
    std::vector<Expected> rstd;
  };

  [[nodiscard]] GuardedMatrix matrix(int columns, DType dtype) const {
    return {setting_.rows(), columns, setting_.margin, dtype};
  }

  [[nodiscard]] std::vector<Linear> linears() const {
    std::vector<Linear> layers;
    std::int64_t first = 0;
    for (const int heads :
         setting_.is_joined ? std::array{setting_.all_heads(), 0, 0} : setting_.heads) {
      const std::int64_t width = std::int64_t{heads} * setting_.head_size;
      Matrix rows = some_columns(weight.view(), first * weight.view().row_stride, x.view().columns);
      rows.rows = width;
      layers.push_back({.weight = rows, .output = some_columns(output_.view(), first, width)});
      if (setting_.has_biases) {
        layers.back().bias = {some_columns(bias.view(), first, width).data, setting_.dtype, width};
      }
      first += width;
    }
    return layers;
  }

  static void expect(const char* name, GuardedMatrix& actual, const std::vector<Expected>& all) {
    auto next = all.begin();
    expect_matrix(name, actual, [&](int row, int column) {
      const Expected expected = *next++;
      if (std::isnan(expected.value)) {
        EXPECT_TRUE(std::isnan(actual(row, column))) << "at " << row << ", " << column;
        return kAnything;
      }
      return expected;
    });
  }

  [[nodiscard]] Results exact_results(bool rounds_product) const {
    const std::vector<Row> weights = weight.rows();
    Results results;
    for (int row = 0; row < setting_.rows(); ++row) {
      const Row input = x.row(row);
      Row product = bias.row(0);
      for (std::size_t column = 0; column < product.size(); ++column) {
        product[column] += dot(input, weights[column]);
      }
      for (int head = 0; head < setting_.all_heads(); ++head) {
        const int kind = setting_.kind_of(head);
        add_head(results, setting_.head_of(product, head), kind,
                 kind < 2 ? transform.angles(row) : ExactAngles{}, rounds_product);
      }
    }
    return results;
  }

  // A head may be rounded before its affine, and each angle to fp16.
  void add_head(Results& results, Row head, int kind, const ExactAngles& angles,
                bool rounds_product) const {
    const double rounding = kind < 2 ? rounding_of(setting_.dtype) : 0;
    Row errors = head;
    std::ranges::transform(head, errors.begin(),
                           [&](double value) { return rounding * std::abs(value); });
    if (setting_.norm && kind < 2) {
      const ExactNorm norm = exact_norm(head, *setting_.norm);
      // The most by which an error of the product, or of its mean, moves a normalized value.
      const double shift =
          ((rounds_product ? rounding : 0) + 0x1p-22) * largest_magnitude(head) * norm.rstd;
      const Row gain = transform.gain(kind);
      const Row norm_bias = transform.bias(kind);
      results.rstd.push_back({norm.rstd, norm.rstd * (kFp32Error + 2 * shift)});
      for (int i = 0; i < setting_.head_size; ++i) {
        const double value = norm.normalized[i];
        const double slack = (2 * shift + kFp32Error) * (1 + std::abs(value));
        results.normalized.push_back({value, slack});
        head[i] = value * gain[i] + norm_bias[i];
        errors[i] = (slack + rounding * (std::abs(value) + slack)) * std::abs(gain[i]) + kFp32Error;
      }
    }
    for (int i = 0; i < 2 * angles.size(); ++i) {
      errors[i] += (rounding_of(DType::kFloat16) + kFp32Error) * (std::abs(head[i]) + errors[i]);
    }
    const Row rotated = angles.rotated(head);
    const Row spread = angles.spread(errors);
    for (int i = 0; i < setting_.head_size; ++i) {
      results.output.push_back({rotated[i], spread[i] + kFp32Error});
    }
  }

  HeadSetting setting_;
  GuardedMatrix output_;
  GuardedMatrix normalized_;
  GuardedMatrix rstd_;
};

class HeadsOnGpu : public OnGpu, public testing::WithParamInterface<PlanRequest> {
 protected:
  static constexpr int kK = 72;

  void SetUp() override {
    OnGpu::SetUp();
    if (!IsSkipped() && major_ != 9 && GetParam() != kCublas) {
      GTEST_SKIP() << "needs a Hopper GPU";
    }
  }

  static int widest_head() { return GetParam() == kPingPong ? 128 : 256; }

  static HeadSetting fitted(HeadSetting setting) {
    setting.tokens = GetParam() == kDecode ? 13 : setting.tokens;
    return setting;
  }

  GuardedProjection projection(const HeadSetting& setting, int k = kK) {
    return {fitted(setting), k, random_};
  }
};

// The decode kernel rounds its product, and the GEMM's epilogue takes only some sizes of head.
class UnroundedHeadsOnGpu : public HeadsOnGpu {};
class StreamedHeadsOnGpu : public HeadsOnGpu {};

std::string name_of(const testing::TestParamInfo<PlanRequest>& each) {
  return each.param == kPingPong      ? "PingPong"
         : each.param == kInterleaved ? "Interleaved"
         : each.param == kCublas      ? "Cublas"
                                      : "Decode";
}

INSTANTIATE_TEST_SUITE_P(, HeadsOnGpu, testing::Values(kPingPong, kInterleaved, kCublas, kDecode),
                         name_of);
INSTANTIATE_TEST_SUITE_P(, UnroundedHeadsOnGpu, testing::Values(kPingPong, kInterleaved, kCublas),
                         name_of);
INSTANTIATE_TEST_SUITE_P(, StreamedHeadsOnGpu, testing::Values(kCublas, kDecode), name_of);

TEST_P(HeadsOnGpu, EachSizeOfRotationAgrees) {
  for (int size = 64; size <= widest_head(); size *= 2) {
    for (int rotary_size = size; rotary_size >= 16; rotary_size /= 2) {
      projection({.head_size = size, .rotary_size = rotary_size, .heads = {1, 1, 1}, .batch = 2})
          .check(GetParam());
    }
  }
}

TEST_P(HeadsOnGpu, RandomOptionsAgree) {
  for (int trial = 0; trial < 18; ++trial) {
    const int size = std::min(64 << trial % 3, widest_head());
    const int rotary_size = std::array{size, size / 4, 0}[trial / 3 % 3];
    GuardedProjection call = projection(random_setting(size, rotary_size, random_));
    call.saves = trial % 4 != 0;
    call.check(GetParam());
  }
}

TEST_P(HeadsOnGpu, InterleavedPairsEndAnywhere) {
  projection({.rotary_size = 42, .is_interleaved = true}).check(GetParam());
}

TEST_P(HeadsOnGpu, KeysNeedNoQueries) {
  projection({.head_size = 64, .heads = {0, 3, 2}}).check(GetParam());
}

// Here, the epilogue steps are spread over many K-blocks.
TEST_P(HeadsOnGpu, ALongKAgreesInAGraph) {
  projection({.has_biases = true, .heads = {2, 1, 1}, .tokens = 144}, 1160)
      .check(GetParam(), Launch::kInGraph);
}

TEST_P(HeadsOnGpu, APositionOutsideTheTablesSpoilsOnlyItsRow) {
  for (const Picks picks : {Picks::kInt32, Picks::kInt64Repeating}) {
    GuardedProjection call = projection({.rotary_size = 64, .picks = picks});
    call.transform.set_position(0, -1);
    call.transform.set_position(5, call.transform.table_rows());
    call.transform.set_position(9, picks == Picks::kInt32 ? INT32_MAX : std::int64_t{1} << 32);
    call.check(GetParam());
  }
}

TEST_P(UnroundedHeadsOnGpu, AHeadIsNormalizedBeforeItIsRounded) {
  // Each head is 8192 + 1, 8192 - 1, ..., which bf16 cannot tell apart.
  GuardedProjection large_mean = projection({.norm = NormKind::kLayer});
  large_mean.x.fill([](int, int column) { return column == 0 ? 8192 : column == 1 ? 1 : 0; });
  large_mean.weight.fill([](int row, int column) { return column == 1 && row % 2 == 1 ? -1 : 1; });
  if (GetParam() != kCublas) {  // In bf16, its product is rounded as PyTorch's is.
    large_mean.check(GetParam());
  }

  GuardedProjection overflow = projection({.dtype = DType::kFloat16, .heads = {1, 1, 0}});
  overflow.x.fill([](int, int) { return 200; });
  overflow.weight.fill([](int, int) { return 8; });
  overflow.check(GetParam());
}

TEST_P(StreamedHeadsOnGpu, OtherSizesAgree) {
  for (const auto& [size, rotary_size] :
       {std::pair{8, 2}, {72, 72}, {80, 32}, {96, 24}, {128, 96}, {528, 528}, {1048, 10}}) {
    HeadSetting setting = random_setting(size, rotary_size, random_);
    setting.norm = size > 256 ? NormKind::kLayer : setting.norm;
    setting.tokens = 11;
    projection(setting).check(GetParam());
  }
}

class UnfusedHeadsOnGpu : public OnGpu {};

TEST_F(UnfusedHeadsOnGpu, MisalignedOperandsAgree) {
  for (const int size : {2, 6, 64}) {
    HeadSetting setting = random_setting(size, size, random_);
    setting.margin = 1;
    GuardedProjection(setting, 72, random_).check(kCublas);
  }
}

TEST_F(UnfusedHeadsOnGpu, AnAffineForEachSampleIsThatOfTheStreamingNorm) {
  constexpr int kRows = 300;
  constexpr int kWidth = 136;
  GuardedMatrix x(kRows, kWidth, 8, DType::kFloat32);
  GuardedMatrix gains(4, kWidth);
  GuardedMatrix biases(4, kWidth);
  GuardedMatrix identity(kWidth, kWidth);
  GuardedMatrix output(kRows, kWidth);
  x.randomize(2, random_, 1);
  gains.randomize(1, random_);
  biases.randomize(1, random_);
  identity.fill([](int row, int column) { return row == column ? 1 : 0; });
  const std::array linears{Linear{.weight = identity.view(), .output = output.view()}};
  kNormLinear.run_guarded({.x = x.view(),
                           .norm = {.kind = NormKind::kLayer, .zero_centered = true},
                           .linears = linears,
                           .request = kInterleaved,
                           .sample_affine = {gains.view(), biases.view()}});
  Row normalized;
  expect_matrix("output", output, [&](int row, int column) {
    normalized = column == 0 ? exact_norm(x.row(row), NormKind::kLayer).normalized : normalized;
    const int sample = row / (kRows / 4);
    return Expected{normalized[column] * (1 + gains(sample, column)) + biases(sample, column),
                    20 * kFp32Error};
  });
}

}  // namespace
}  // namespace freenorm
