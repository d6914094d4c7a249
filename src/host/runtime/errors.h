// Failures travel as exceptions inside the host layer, and leave it as a Status.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "freenorm/status.h"

namespace freenorm::detail {

class Error : public std::runtime_error {
 public:
  Error(StatusCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] StatusCode code() const { return code_; }

 private:
  StatusCode code_;
};

template <class... Parts>
[[noreturn]] void fail(StatusCode code, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(code, message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) {
    fail(StatusCode::kInvalidArgument, parts...);
  }
}

template <class Function>
Status status_of(Function function) {
  try {
    function();
    return {};
  } catch (const Error& error) {
    return {error.code(), error.what()};
  }
}

}  // namespace freenorm::detail
