// flash_norm_attention, its backward, and reduce_mask. See host/planner/operation.h.
#pragma once

#include "host/attention/planning/planner.h"
#include "host/planner/operation.h"

namespace freenorm::detail {

void validate(const MaskShape& shape);
void validate(const AttentionMask& mask, const void* reduced);

void validate(const FlashNormAttentionArguments& arguments, Purpose purpose);
AttentionConfig prepare(const FlashNormAttentionArguments& arguments, Purpose purpose,
                        const Site& site);
void launch(const FlashNormAttentionArguments& arguments, const AttentionConfig& prepared,
            Workspace workspace, const Site& site);

void validate(const FlashNormAttentionBackwardArguments& arguments, Purpose purpose);
AttentionConfig prepare(const FlashNormAttentionBackwardArguments& arguments, Purpose purpose,
                        const Site& site);
void launch(const FlashNormAttentionBackwardArguments& arguments, const AttentionConfig& prepared,
            Workspace workspace, const Site& site);

}  // namespace freenorm::detail
