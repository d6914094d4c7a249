// Views of tensors, and copies where no view will do.
#include "torch/operands.h"

#include <torch/csrc/stable/ops.h>

#include <functional>
#include <numeric>
#include <string_view>

#include "device/layout.h"
#include "host/runtime/errors.h"

namespace freenorm::detail {
namespace {

DType dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::BFloat16:
      return DType::kBFloat16;
    case ScalarType::Half:
      return DType::kFloat16;
    case ScalarType::Float:
      return DType::kFloat32;
    default:
      fail(StatusCode::kInvalidArgument, "a tensor is not bf16, fp16 or fp32");
  }
}

// Tensor::scalar_type asks PyTorch for the code of each dtype in turn, and bf16 is the thirteenth.
DType dtype_of(const Tensor& tensor) {
  static const std::int32_t bfloat16_code = aoti_torch_dtype_bfloat16();
  std::int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code == bfloat16_code ? DType::kBFloat16 : dtype_of(tensor.scalar_type());
}

// The product of the leading dimensions.
std::int64_t row_count(torch::headeronly::IntHeaderOnlyArrayRef sizes) {
  require(!sizes.empty(), "a tensor has no dimensions");
  std::int64_t rows = 1;
  for (std::size_t dim = 0; dim + 1 < sizes.size(); ++dim) {
    rows *= sizes[dim];
  }
  return rows;
}

// The tensor's shape as a contiguous matrix, with no data.
Matrix packed_like(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  const std::int64_t rows = row_count(sizes);
  return {nullptr, dtype_of(tensor), rows, sizes.back()};
}

Heads packed_heads_like(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  require(sizes.size() == 3 || sizes.size() == 4, "a tensor has neither 3 nor 4 dimensions");
  const auto* last = sizes.end();
  return {nullptr,  dtype_of(tensor), sizes.size() == 4 ? sizes[0] : 1,
          last[-3], last[-2],         last[-1]};
}

// A copy helps a misaligned matrix only if its own rows would be aligned.
bool is_best_left(const ConstMatrix& matrix) {
  return is_row_major(matrix) && has_little_padding(matrix) &&
         (suits_tensor_map(matrix) || matrix.columns % 8 != 0);
}

// Before PyTorch 2.13, the stable ABI logs why a call failed, but does not pass that on.
bool may_be_out_of_memory(std::string_view message) {
  const auto has = [&](std::string_view part) {
    return message.find(part) != std::string_view::npos;
  };
  return has("out of memory") || !has("originally from");
}

Tensor allocate(const Tensor& like, torch::headeronly::IntHeaderOnlyArrayRef sizes,
                ScalarType dtype) {
  try {
    return torch::stable::new_empty(like, sizes, dtype);
  } catch (const std::runtime_error& error) {
    if (!may_be_out_of_memory(error.what())) {
      throw;
    }
    throw std::runtime_error("CUDA out of memory. freenorm could not allocate a tensor");
  }
}

// The core would refuse it too, but only after the results had been allocated.
void require_valid_extents(const char* name, const ConstMatrix& shape) {
  raise_unless_ok(status_of([&] { validate_extents(name, shape.rows, shape.columns); }));
}

}  // namespace

void raise_unless_ok(const Status& status) {
  if (status.code == StatusCode::kInvalidArgument) {
    throw std::invalid_argument(status.message);
  }
  if (!status.ok()) {
    throw std::runtime_error(status.message);
  }
}

Operands::Operands(const Tensor& x, Purpose purpose, const char* name)
    : x_(x),
      x_shape_(x.scalar_type() == ScalarType::Bool ? ConstMatrix{} : packed_like(x)),
      device_index_(x.get_device_index()),
      purpose_(purpose) {
  require_valid_extents(name, x_shape_);
}

void Operands::require_same_device(const Tensor& tensor) const {
  require(tensor.is_cuda() && tensor.get_device_index() == device_index_,
          "a tensor is not on the GPU of x");
}

// Fails if the leading dimensions have no single stride.
std::optional<ConstMatrix> Operands::in_place(const Tensor& tensor) const {
  require_same_device(tensor);
  ConstMatrix view = packed_like(tensor);
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  view.data = tensor.const_data_ptr();
  view.column_stride = strides.back();
  std::int64_t inner_rows = 1;
  for (auto dim = static_cast<std::ptrdiff_t>(sizes.size()) - 2; dim >= 0; --dim) {
    if (inner_rows == 1) {
      view.row_stride = strides[dim];
    } else if (sizes[dim] != 1 && strides[dim] != inner_rows * view.row_stride) {
      return std::nullopt;
    }
    inner_rows *= sizes[dim];
  }
  return view;
}

const void* Operands::packed_data(const Tensor& tensor) {
  if (purpose_ == Purpose::kPlan) {
    return nullptr;
  }
  Tensor& copy = temporaries_.emplace_back(allocate(tensor, tensor.sizes(), tensor.scalar_type()));
  torch::stable::copy_(copy, tensor);
  return copy.const_data_ptr();
}

ConstMatrix Operands::packed_copy(const Tensor& tensor) {
  ConstMatrix view = packed_like(tensor);
  view.data = packed_data(tensor);
  return view;
}

ConstMatrix Operands::matrix(const Tensor& tensor) {
  const auto view = in_place(tensor);
  return view && is_best_left(*view) ? *view : packed_copy(tensor);
}

ConstMatrix Operands::weight(const Tensor& tensor) {
  require_valid_extents("weight", packed_like(tensor));
  const auto view = in_place(tensor);
  return view && is_best_left(as_stored(*view)) ? *view : packed_copy(tensor);
}

std::optional<ConstMatrix> Operands::matrix(const OptionalTensor& tensor) {
  return tensor ? std::optional(matrix(*tensor)) : std::nullopt;
}

ConstVector Operands::vector(const Tensor& tensor) {
  const ConstMatrix row = matrix(tensor);
  return {row.data, row.dtype, row.columns};
}

std::optional<ConstVector> Operands::vector(const OptionalTensor& tensor) {
  return tensor ? std::optional(vector(*tensor)) : std::nullopt;
}

Mask Operands::mask(const Tensor& tensor) {
  require_same_device(tensor);
  const auto sizes = tensor.sizes();
  const std::int64_t rows = row_count(sizes);
  const void* data = tensor.is_contiguous() ? tensor.const_data_ptr() : packed_data(tensor);
  return {static_cast<const bool*>(data), rows, sizes.back()};
}

ConstHeads Operands::heads(const Tensor& tensor, bool must_be_matrix) {
  require_same_device(tensor);
  ConstHeads packed = packed_heads_like(tensor);
  ConstHeads view = packed;
  const auto strides = tensor.strides();
  view.data = tensor.const_data_ptr();
  view.head_stride = strides.end()[-2];
  view.token_stride = strides.end()[-3];
  view.batch_stride = strides.front();
  if (strides.back() == 1 && suits_tensor_map(view) && (!must_be_matrix || is_matrix(view))) {
    return view;
  }
  packed.data = packed_data(tensor);
  return packed;
}

std::optional<ConstHeads> Operands::heads(const OptionalTensor& tensor, bool must_be_matrix) {
  return tensor ? std::optional(heads(*tensor, must_be_matrix)) : std::nullopt;
}

ConstHeads Operands::token_heads(const Tensor& tensor, bool must_be_matrix) {
  const auto sizes = tensor.sizes();
  if (sizes.size() == 3 || sizes.size() == 4) {
    return heads(tensor, must_be_matrix);
  }
  require_same_device(tensor);
  require(sizes.size() >= 2, "a tensor has no heads");
  const void* data = tensor.is_contiguous() ? tensor.const_data_ptr() : packed_data(tensor);
  const std::int64_t tokens = row_count({sizes.data(), sizes.size() - 1});
  return {data, dtype_of(tensor), 1, tokens, sizes.end()[-2], sizes.back()};
}

std::optional<Offsets> Operands::offsets(const OptionalTensor& tensor) {
  if (!tensor) {
    return std::nullopt;
  }
  require_same_device(*tensor);
  const ScalarType type = tensor->scalar_type();
  require(type == ScalarType::Int || type == ScalarType::Long, "offsets are not int32 or int64");
  return Offsets{tensor->is_contiguous() ? tensor->const_data_ptr() : packed_data(*tensor),
                 type == ScalarType::Int ? IndexType::kInt32 : IndexType::kInt64, tensor->numel()};
}

const void* Operands::mask_blocks(const OptionalTensor& tensor, std::size_t bytes) {
  if (!tensor) {
    require(purpose_ == Purpose::kPlan, "a mask has not been reduced");
    return nullptr;
  }
  require_same_device(*tensor);
  require(tensor->scalar_type() == ScalarType::Int && tensor->is_contiguous() &&
              tensor->numel() * sizeof(std::int32_t) == bytes,
          "a mask's blocks are not those of its shape");
  return tensor->const_data_ptr();
}

const std::uint64_t* Operands::seed(const OptionalTensor& tensor) {
  if (!tensor) {
    return nullptr;
  }
  require_same_device(*tensor);
  require(tensor->scalar_type() == ScalarType::Long && tensor->numel() == 1,
          "a seed is not one int64");
  return static_cast<const std::uint64_t*>(tensor->const_data_ptr());
}

void* Operands::allocate_result(Tensor& tensor, torch::headeronly::IntHeaderOnlyArrayRef sizes,
                                ScalarType dtype) {
  if (purpose_ == Purpose::kPlan) {
    return nullptr;
  }
  tensor = allocate(x_, sizes, dtype);
  return tensor.mutable_data_ptr();
}

Matrix Operands::result(Tensor& tensor, std::int64_t columns, ScalarType dtype) {
  if (columns == x_shape_.columns) {
    return {allocate_result(tensor, x_.sizes(), dtype), dtype_of(dtype), x_shape_.rows, columns};
  }
  std::vector<std::int64_t> sizes = x_.sizes().vec();
  sizes.back() = columns;
  return {allocate_result(tensor, sizes, dtype), dtype_of(dtype), x_shape_.rows, columns};
}

Matrix Operands::result_ending_in(Tensor& tensor, std::size_t replaced,
                                  std::initializer_list<std::int64_t> last, ScalarType dtype) {
  const auto product = [](const auto& sizes) {
    return std::reduce(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
  };
  std::vector<std::int64_t> sizes = x_.sizes().vec();
  require(replaced <= sizes.size(), "a tensor has too few dimensions");
  sizes.resize(sizes.size() - replaced);
  const std::int64_t rows = product(sizes);
  sizes.insert(sizes.end(), last);
  return {allocate_result(tensor, sizes, dtype), dtype_of(dtype), rows, product(last)};
}

Vector Operands::vector_result(Tensor& tensor, std::int64_t size, ScalarType dtype) {
  return {allocate_result(tensor, {size}, dtype), dtype_of(dtype), size};
}

void* Operands::words_result(Tensor& tensor, std::size_t bytes) {
  return allocate_result(tensor, {static_cast<std::int64_t>(bytes / sizeof(std::int32_t))},
                         ScalarType::Int);
}

Heads Operands::heads_result(Tensor& tensor, const Tensor& like, ScalarType dtype) {
  Heads view = packed_heads_like(like);
  view.data = allocate_result(tensor, like.sizes(), dtype);
  view.dtype = dtype_of(dtype);
  return view;
}

std::optional<Matrix> Operands::result(OptionalTensor& tensor, std::int64_t columns,
                                       OptionalType dtype) {
  return dtype ? std::optional(result(tensor.emplace(), columns, *dtype)) : std::nullopt;
}

std::optional<Vector> Operands::vector_result(OptionalTensor& tensor, std::int64_t size,
                                              OptionalType dtype) {
  return dtype ? std::optional(vector_result(tensor.emplace(), size, *dtype)) : std::nullopt;
}

std::optional<Heads> Operands::heads_result(OptionalTensor& tensor, const Tensor& like,
                                            OptionalType dtype) {
  return dtype ? std::optional(heads_result(tensor.emplace(), like, *dtype)) : std::nullopt;
}

std::optional<Matrix> Operands::result_like(OptionalTensor& tensor, const OptionalTensor& like,
                                            OptionalType dtype) {
  if (!dtype) {
    return std::nullopt;
  }
  if (!like) {
    fail(StatusCode::kInvalidArgument, "the gradient of an absent tensor is asked for");
  }
  Matrix view = packed_like(*like);
  view.data = allocate_result(tensor.emplace(), like->sizes(), *dtype);
  view.dtype = dtype_of(*dtype);
  return view;
}

std::optional<Vector> Operands::statistic(OptionalTensor& tensor, bool is_wanted) {
  return vector_result(tensor, x_shape_.rows, dtype_if(is_wanted, ScalarType::Float));
}

Workspace Operands::workspace(std::size_t bytes) {
  if (bytes == 0) {
    return {};
  }
  const auto size = static_cast<std::int64_t>(bytes);
  const Tensor& tensor = temporaries_.emplace_back(allocate(x_, {size}, ScalarType::Byte));
  return {tensor.mutable_data_ptr(), bytes};
}

}  // namespace freenorm::detail
