// What validation and the planner say of a call of either pass of attention.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "host/attention/operation.h"
#include "host/runtime/errors.h"
#include "imagined_devices.h"
#include "imagined_operands.h"

namespace freenorm::detail {

template <class Arguments>
std::string complaint_about(const Arguments& arguments, Purpose purpose = Purpose::kRun) {
  return status_of([&] { validate(arguments, purpose); }).message;
}

template <class Arguments>
void expect_named(const Arguments& valid, const Mistakes<Arguments>& mistakes) {
  ASSERT_EQ(complaint_about(valid), "");
  expect_complaints(
      [&](const auto& change) {
        Arguments arguments = valid;
        change(arguments);
        validate(arguments, Purpose::kRun);
      },
      mistakes);
}

template <class Arguments>
Plan plan_of(const Arguments& arguments, const DeviceFacts& device = kH200) {
  return attention_config(arguments, device).plan;
}

// Whether so many heads can exchange statistics, if the request is for no transport.
inline bool can_be_peers(std::int64_t heads, const DeviceFacts& device) {
  return heads <= device.most_peers || (heads <= 8 && device.resident_clusters[heads] > 0);
}

template <class Arguments>
void expect_unsupported(const std::string& start, const Arguments& arguments,
                        const DeviceFacts& device = kH200) {
  const Status status = status_of([&] { attention_config(arguments, device); });
  EXPECT_EQ(status.code, StatusCode::kUnsupported) << start;
  EXPECT_TRUE(status.message.starts_with(start))
      << status.message << " does not start with " << start;
}

}  // namespace freenorm::detail
