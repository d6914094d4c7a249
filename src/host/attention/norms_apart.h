// flash_norm_attention for a norm that spans more heads than a peer group may have. Streaming
// kernels run the norms and the residuals around a plain GDPA, and save what the fused kernel
// would.
#pragma once

#include <functional>

#include "freenorm/attention.h"

namespace freenorm::detail {

// The size of the temporaries.
std::size_t norms_apart_bytes(const FlashNormAttentionArguments& arguments);

// Enqueues the passes, and between them calls `launch_gdpa` with the arguments of that.
void launch_norms_apart(const FlashNormAttentionArguments& arguments, void* temporaries,
                        Stream stream,
                        const std::function<void(const FlashNormAttentionArguments&)>& launch_gdpa);

}  // namespace freenorm::detail
