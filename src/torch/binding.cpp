// The operators that tell Python about this build.
#include "torch/binding.h"

#include <cuda_runtime_api.h>

#include "torch/stages.h"

namespace freenorm::detail {
namespace {

std::int64_t cuda_version() { return CUDART_VERSION; }
std::int64_t seen_sm_carveout() { return sm_carveout(); }

std::string line_of_names(std::string line, const auto& list) {
  for (const auto& [name, value] : list) {
    line += std::string(" ") + name;
  }
  return line + "\n";
}

// A line for the activations, one for the paths, and one for each operator.
std::string describe_binding() {
  std::string text = line_of_names("activations", kActivations) + line_of_names("paths", kPaths);
  for (const auto& signature : signatures()) {
    text += signature() + "\n";
  }
  return text;
}

}  // namespace

std::vector<std::function<std::string()>>& signatures() {
  static std::vector<std::function<std::string()>> all;
  return all;
}

STABLE_TORCH_LIBRARY_IMPL(freenorm, CompositeExplicitAutograd, library) {
  library.impl("_cuda_version", TORCH_BOX(&cuda_version));
  library.impl("_sm_carveout", TORCH_BOX(&seen_sm_carveout));
  library.impl("_describe_binding", TORCH_BOX(&describe_binding));
}

}  // namespace freenorm::detail
