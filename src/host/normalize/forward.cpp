// normalize and dropout_factors: validate, launch.
#include "device/layout.h"
#include "freenorm/norm.h"
#include "host/normalize/operation.h"
#include "host/runtime/cuda_check.h"
#include "streaming/block/dropout_factors.h"
#include "streaming/streaming_norm.h"

namespace freenorm {
namespace detail {
namespace {

StreamingNormParams params_of(const NormalizeArguments& arguments) {
  const std::int64_t rows = arguments.x.rows;
  return {.x = arguments.x,
          .residual = arguments.residual.value_or(ConstMatrix{}),
          .norm = lower(arguments.norm),
          .output = arguments.output,
          .sum = arguments.sum.value_or(Matrix{}),
          .normalized = arguments.normalized.value_or(Matrix{}),
          .mean = floats_of(arguments.mean),
          .rstd = floats_of(arguments.rstd),
          .branch = lower(arguments.branch, rows),
          .branch_rows = arguments.branch_saves.rows.value_or(Matrix{}),
          .branch_rstd = floats_of(arguments.branch_saves.rstd),
          .sample_affine = is_present(arguments.sample_affine)
                               ? std::optional(lower(arguments.norm, arguments.sample_affine, rows))
                               : std::nullopt,
          .output_copy = arguments.output_copy.value_or(Matrix{}),
          .skips_norm = arguments.skips_norm};
}

}  // namespace
}  // namespace detail

Status normalize(const NormalizeArguments& arguments, Stream stream) {
  using namespace detail;
  return status_of([&] {
    validate(arguments);
    if (arguments.x.rows > 0 && arguments.x.columns > 0) {
      check(launch_streaming_norm(params_of(arguments), stream), "launching the streaming norm");
    }
  });
}

Status dropout_factors(const Dropout& dropout, const Matrix& factors, Stream stream) {
  using namespace detail;
  return status_of([&] {
    validate(dropout, factors);
    if (factors.rows > 0 && factors.columns > 0) {
      check(launch_dropout_factors(lower(dropout), factors, stream), "launching dropout's factors");
    }
  });
}

}  // namespace freenorm
