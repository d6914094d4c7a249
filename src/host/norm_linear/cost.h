// Estimates of run time, good enough to rank the ways to run norm_linear.
#pragma once

#include "host/norm_linear/planner.h"

namespace freenorm::detail {

double lazy_microseconds(const NormLinearProblem& problem, const GemmConfig& config);
double decode_microseconds(const NormLinearProblem& problem, const DecodeShape& shape,
                           const DeviceFacts& device);

// The times of the two kernels of the unfused path: the norm, and our GEMM on `m` of the rows.
double norm_microseconds(const NormLinearProblem& problem);
double plain_microseconds(std::int64_t m, const NormLinearProblem& problem,
                          const GemmConfig& config);

// The time of the unfused path with cuBLASLt, reduced by a Margin. It is infinite if cuBLASLt
// cannot take the call.
double microseconds_to_beat_cublas(const NormLinearProblem& problem, const DeviceFacts& device);

}  // namespace freenorm::detail
