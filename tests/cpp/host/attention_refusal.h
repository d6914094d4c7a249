// What the attention planner says of a call that its kernels cannot take.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "host/attention_planner.h"
#include "host/errors.h"
#include "imagined_devices.h"

namespace freenorm::detail {

template <class Arguments>
void expect_unsupported(const std::string& start, const Arguments& arguments,
                        const DeviceFacts& device = kH200) {
  const Status status = status_of([&] { attention_config(arguments, device); });
  EXPECT_EQ(status.code, StatusCode::kUnsupported) << start;
  EXPECT_TRUE(status.message.starts_with(start))
      << status.message << " does not start with " << start;
}

}  // namespace freenorm::detail
