// Real and imagined GPUs, for the planners.
#pragma once

#include <array>

#include "host/runtime/device_facts.h"

namespace freenorm::detail {

inline constexpr DeviceFacts kH200{
    9, 132, true, {0, 132, 66, 39, 30, 22, 17, 15, 15, 7, 7, 7, 7, 7, 7, 7, 7}};
inline constexpr DeviceFacts kPartition{9, 16, true, {0, 16, 8, 4, 4, 2, 2, 2, 0}};
inline constexpr DeviceFacts kNoClusters{9, 78, true, {0, 78}};
inline constexpr DeviceFacts kNoCooperation{9, 9, false, {0, 9, 4, 3, 2, 1, 1, 1, 1}};
inline constexpr DeviceFacts kA100{8, 108, true};

inline constexpr std::array kHoppers{kH200, kPartition, kNoClusters, kNoCooperation};

}  // namespace freenorm::detail
