// The functions that may follow a linear layer. Each agrees with its namesake in PyTorch.
#pragma once

#include <cstdint>

namespace freenorm {

enum class Activation : std::uint8_t {
  kNone,
  kRelu,
  kRelu2,      // The square of ReLU.
  kLeakyRelu,  // Negative inputs have a slope of 0.01.
  kGelu,       // The exact form, with erf.
  kGeluTanh,
  kSilu,
  kHardswish,
};

}  // namespace freenorm
