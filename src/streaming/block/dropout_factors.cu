// A thread takes the columns that share one call of the generator.
#include "device/launch.cuh"
#include "streaming/block/dropout_factors.h"
#include "streaming/row_segment.cuh"

namespace freenorm::detail {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void dropout_factors_kernel(DropoutParams dropout,
                                                                   Matrix factors, bool in_chunks) {
  const std::int64_t runs = ceil_div<std::int64_t>(factors.columns, kDropoutColumns);
  const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= factors.rows * runs) {
    return;
  }
  const auto row = static_cast<unsigned>(index / runs);
  const auto column = static_cast<unsigned>(index % runs * kDropoutColumns);
  const auto columns = static_cast<unsigned>(factors.columns);
  RowSegment<Access::kChunks, kDropoutColumns> run(row, column, 0, columns);
  run.zip([](float& factor) { factor = 1; });
  if (dropout.is_present()) {
    run.drop_out(dropout, *dropout.seed, row);
  }
  if (in_chunks) {
    run.write(factors);
    return;
  }
  with_element(factors.dtype, [&]<class Element>(Element) {
    Element* first = run.first_in<Element>(factors);
    unsigned offset = 0;
    run.zip([&](float factor) {
      if (column + offset < columns) {
        first[offset] = static_cast<Element>(factor);
      }
      ++offset;
    });
  });
}

}  // namespace

cudaError_t launch_dropout_factors(const DropoutParams& dropout, const Matrix& factors,
                                   cudaStream_t stream) {
  const std::int64_t runs = factors.rows * ceil_div<std::int64_t>(factors.columns, kDropoutColumns);
  return launch_plain(dropout_factors_kernel,
                      {dim3(ceil_div<std::int64_t>(runs, kThreads)), dim3(kThreads)}, stream,
                      dropout, factors, allows_chunks(factors.columns, factors));
}

}  // namespace freenorm::detail
