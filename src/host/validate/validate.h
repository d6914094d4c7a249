// Checks of public arguments. Each throws an Error that names the first one at fault.
#pragma once

#include <cstdint>

#include "freenorm/attention_backward.h"
#include "freenorm/backward.h"
#include "freenorm/linear_norm.h"
#include "freenorm/norm.h"
#include "freenorm/norm_linear.h"
#include "freenorm/product.h"

namespace freenorm::detail {

// Planning reads no memory, and so may be given null pointers.
enum class Purpose : std::uint8_t { kPlan, kRun };

void validate_extents(const char* name, std::int64_t rows, std::int64_t columns);
void validate(const LinearNormArguments& arguments, Purpose purpose);
void validate(const NormLinearArguments& arguments, Purpose purpose);
void validate(const FoldArguments& arguments);
void validate(const NormalizeArguments& arguments);
void validate(const ProductArguments& arguments, Purpose purpose);
void validate(const LinearNormBackwardArguments& arguments, Purpose purpose);
void validate(const NormalizeBackwardArguments& arguments, Purpose purpose);
void validate(const FoldBackwardArguments& arguments, Purpose purpose);
void validate(const LinearActivationBackwardArguments& arguments, Purpose purpose);
void validate(const FlashNormAttentionArguments& arguments, Purpose purpose);
void validate(const FlashNormAttentionBackwardArguments& arguments, Purpose purpose);
void validate(Workspace workspace, std::size_t needed_bytes);

}  // namespace freenorm::detail
