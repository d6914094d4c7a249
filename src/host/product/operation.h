// product. See host/planner/operation.h.
#pragma once

#include "freenorm/product.h"
#include "host/planner/operation.h"

namespace freenorm::detail {

struct PreparedProduct {
  Plan plan;  // The whole workspace is cuBLASLt's scratch.
};

void validate(const ProductArguments& arguments, Purpose purpose);
PreparedProduct prepare(const ProductArguments& arguments, Purpose purpose, const Site& site);
void launch(const ProductArguments& arguments, const PreparedProduct& prepared, Workspace workspace,
            const Site& site);

}  // namespace freenorm::detail
