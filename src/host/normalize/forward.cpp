// normalize: validate, launch.
#include "device/layout.h"
#include "freenorm/norm.h"
#include "host/normalize/operation.h"
#include "host/runtime/cuda_check.h"
#include "streaming/streaming_norm.h"

namespace freenorm {

Status normalize(const NormalizeArguments& arguments, Stream stream) {
  using namespace detail;
  return status_of([&] {
    validate(arguments);
    if (arguments.x.rows == 0 || arguments.x.columns == 0) {
      return;
    }
    check(launch_streaming_norm({.x = arguments.x,
                                 .residual = arguments.residual.value_or(ConstMatrix{}),
                                 .norm = lower(arguments.norm),
                                 .output = arguments.output,
                                 .sum = arguments.sum.value_or(Matrix{}),
                                 .normalized = arguments.normalized.value_or(Matrix{}),
                                 .mean = floats_of(arguments.mean),
                                 .rstd = floats_of(arguments.rstd)},
                                stream),
          "launching the streaming norm");
  });
}

}  // namespace freenorm
