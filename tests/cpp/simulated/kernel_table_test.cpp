// Every listed kernel has an instance of its own, and nothing else is taken for one of them.
#include "gemm/kernel_table.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "attention/long_keys/params.h"
#include "attention/short_keys/params.h"
#include "decode/decode_params.h"
#include "host/runtime/launch.h"
#include "host/validate/checker.h"
#include "simulation.h"

namespace freenorm::detail {
namespace {

class KernelTable : public testing::TestWithParam<DType> {
 protected:
  static bool is_built() { return std::ranges::count(kBuiltDTypes, GetParam()) > 0; }

  void expect_instance(const void* function) {
    EXPECT_EQ(function != nullptr, is_built());
    EXPECT_TRUE(function == nullptr || found_.insert(function).second);
  }

  template <template <TileShape, class> class EpilogueFor>
  void expect_row() {
    for (const TileShape tile : GemmRow<EpilogueFor>::kTiles) {
      const GemmKernel kernel = find_kernel<EpilogueFor>({GetParam(), tile});
      expect_instance(kernel.function);
      EXPECT_TRUE(kernel.function == nullptr || kernel.tile == tile);
    }
    EXPECT_EQ(find_kernel<EpilogueFor>({GetParam(), {32, 32}}).function, nullptr);
  }

 private:
  std::set<const void*> found_;
};

INSTANTIATE_TEST_SUITE_P(, KernelTable,
                         testing::Values(DType::kBFloat16, DType::kFloat16, DType::kFloat32),
                         [](const auto& each) { return name_of(each.param); });

TEST_P(KernelTable, HasEachGemm) {
  expect_row<PreNorm>();
  expect_row<Activate>();
  expect_row<TransformHeads>();
  expect_row<ActivationBackward>();
  expect_row<Block>();
  expect_row<NormBackward>();
  expect_row<PostNorm>();
  expect_row<Residual>();
}

TEST_P(KernelTable, HasEachWidthOfDecode) {
  expect_instance(find_decode_kernel(GetParam(), DecodeShape::kColumnMultiple));
  expect_instance(find_decode_kernel(GetParam(), DecodeShape::kMaxColumns));
  EXPECT_EQ(find_decode_kernel(GetParam(), DecodeShape::kMaxColumns + 1), nullptr);
}

TEST_P(KernelTable, HasEachKindOfAttention) {
  for (const bool is_bare : kEither) {
    expect_instance(short_keys_forward_kernel({GetParam(), is_bare}).function);
    expect_instance(short_keys_backward_kernel({GetParam(), is_bare, false}).function);
    const void* for_kv_blocks = short_keys_backward_kernel({GetParam(), is_bare, true}).function;
    if (most_backward_kv_blocks(GetParam()) > 1) {
      expect_instance(for_kv_blocks);
    } else {
      EXPECT_EQ(for_kv_blocks, nullptr);
    }
  }
  for (const auto find : {long_keys_forward_kernel, long_keys_backward_kernel}) {
    for (const bool softmax : {false, true}) {
      for (const bool drops : {false, true}) {
        for (const int head_size : kHeadSizes) {
          expect_instance(find({GetParam(), head_size, softmax, drops}).function);
        }
        EXPECT_EQ(find({GetParam(), 96, softmax, drops}).function, nullptr);
      }
    }
  }
}

TEST_P(KernelTable, HasForwardInstancesOfTheirOwnForSplits) {
  for (const bool softmax : kEither) {
    for (const bool drops : kEither) {
      for (const int head_size : kHeadSizes) {
        for (const bool splits : kEither) {
          const LongKeysKind kind{GetParam(), head_size, softmax, drops, splits};
          expect_instance(long_keys_forward_kernel(kind).function);
        }
      }
    }
  }
}

TEST(Launcher, RefusesAMissingKernel) {
  const Simulation gpu(0);
  const Status status = status_of([] { const Launcher launcher(nullptr, 128, 0); });
  EXPECT_EQ(status.code, StatusCode::kUnsupported);
}

}  // namespace
}  // namespace freenorm::detail
