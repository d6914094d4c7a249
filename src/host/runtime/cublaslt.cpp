// cuBLASLt is column-major, so it sees each row-major matrix transposed, and computes
// product.T = weight @ x.T.
#include "host/runtime/cublaslt.h"

#include <cublasLt.h>

#include <bit>

#include "device/layout.h"
#include "host/runtime/made_once.h"
#include "host/runtime/recent_results.h"
#include "host/runtime/split_k.h"

namespace freenorm::detail {
namespace {

void check(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail(StatusCode::kCudaError, "cuBLASLt: ", action,
         " failed: ", cublasLtGetStatusString(status));
  }
}

// The handles are never destroyed: at exit, the CUDA context may be gone already.
cublasLtHandle_t current_handle() {
  static MadeOnce<int, cublasLtHandle_t> handles;
  return handles.get(current_device(), [] {
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle), "creating a handle");
    return handle;
  });
}

cudaDataType type_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return CUDA_R_16BF;
    case DType::kFloat16:
      return CUDA_R_16F;
    case DType::kFloat32:
      return CUDA_R_32F;
  }
  fail(StatusCode::kInvalidArgument, "an operand of cuBLASLt has an unknown dtype");
}

// The largest power of two that divides the address and the pitch, up to the 256 bytes that
// cuBLASLt's heuristic assumes unless it is told otherwise.
std::uint32_t alignment_of(const void* data, std::int64_t pitch_bytes = 0) {
  const std::uintptr_t bits =
      reinterpret_cast<std::uintptr_t>(data) | static_cast<std::uintptr_t>(pitch_bytes) | 256U;
  return 1U << std::countr_zero(bits);
}

// A matrix as cuBLASLt sees it.
struct Operand {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t leading_dimension;
  cudaDataType type;
  std::uint32_t alignment;

  static Operand of(const ConstMatrix& stored) {
    return {stored.columns, stored.rows, pitch(stored) / size_of(stored.dtype),
            type_of(stored.dtype), alignment_of(stored.data, pitch(stored))};
  }

  [[nodiscard]] cublasLtMatrixLayoutOpaque_t layout() const {
    cublasLtMatrixLayoutOpaque_t layout;
    check(cublasLtMatrixLayoutInit(&layout, type, rows, columns, leading_dimension),
          "describing a matrix");
    return layout;
  }

  bool operator==(const Operand&) const = default;
};

// All that the choice of an algorithm for `d = a @ b + c` depends on. Gemm describes the product to
// cuBLASLt from these fields, so that an algorithm is reused only where it would be chosen again.
struct Question {
  Operand a;
  Operand b;
  Operand c;
  Operand d;
  cublasOperation_t on_a;
  cublasOperation_t on_b;
  std::uint32_t bias_alignment;  // Zero if there is no bias.
  std::size_t workspace_bytes;
  std::int32_t sm_count;    // Zero for the whole GPU.
  cublasLtHandle_t handle;  // Each GPU has its own.

  bool operator==(const Question&) const = default;
};

// The memory of one product.
struct Addresses {
  const void* a;
  const void* b;
  const void* c;
  void* d;
  const void* bias;
  void* workspace;
};

class Gemm {
 public:
  Gemm(const Question& question, const Addresses& data) : question_(question), data_(data) {
    check(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a GEMM");
    describe(CUBLASLT_MATMUL_DESC_TRANSA, question.on_a);
    describe(CUBLASLT_MATMUL_DESC_TRANSB, question.on_b);
    describe(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, question.sm_count);
    if (question.bias_alignment != 0) {
      describe(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, reinterpret_cast<std::uintptr_t>(data.bias));
    }
  }

  void run(float share_of_addend, Stream stream) {
    thread_local RecentResults<Question, cublasLtMatmulAlgo_t> algorithms;
    const cublasLtMatmulAlgo_t algorithm =
        algorithms.get(question_, [&] { return with_every_term(fastest_algorithm()); });
    const float one = 1;
    check(cublasLtMatmul(question_.handle, &operation_, &one, data_.a, &a_, data_.b, &b_,
                         &share_of_addend, data_.c, &c_, data_.d, &d_, &algorithm, data_.workspace,
                         question_.workspace_bytes, stream),
          "the GEMM");
  }

 private:
  template <class Value>
  void describe(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check(cublasLtMatmulDescSetAttribute(&operation_, attribute, &value, sizeof value),
          "describing a GEMM");
  }

  cublasLtMatmulAlgo_t fastest_algorithm() {
    cublasLtMatmulPreferenceOpaque_t preference;
    check(cublasLtMatmulPreferenceInit(&preference), "setting preferences");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value),
            "setting preferences");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{question_.workspace_bytes});
    if (question_.d.type != CUDA_R_32F) {  // Other reduction schemes might round partial sums.
      prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    }
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, question_.a.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, question_.b.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, question_.c.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, question_.d.alignment);

    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check(cublasLtMatmulAlgoGetHeuristic(question_.handle, &operation_, &a_, &b_, &c_, &d_,
                                         &preference, 1, &best, &found),
          "choosing an algorithm");
    check(found > 0 ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED, "choosing an algorithm");
    return best.algo;
  }

  // Changes the algorithm's split of K if it would drop terms. See split_k.h.
  cublasLtMatmulAlgo_t with_every_term(const cublasLtMatmulAlgo_t& algorithm) {
    std::int32_t splits = 0;
    std::size_t written = 0;
    check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                               sizeof splits, &written),
          "reading an algorithm");
    const std::int64_t k = question_.on_b == CUBLAS_OP_N ? question_.b.rows : question_.b.columns;
    if (!drops_terms(k, splits)) {
      return algorithm;
    }
    return split(algorithm, nearest_whole_split(k, splits, [&](int other) {
                   return can_run(split(algorithm, other));
                 }));
  }

  static cublasLtMatmulAlgo_t split(cublasLtMatmulAlgo_t algorithm, std::int32_t splits) {
    const auto configure = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, auto value) {
      check(cublasLtMatmulAlgoConfigSetAttribute(&algorithm, attribute, &value, sizeof value),
            "changing an algorithm");
    };
    configure(CUBLASLT_ALGO_CONFIG_SPLITK_NUM, splits);
    if (splits == 1) {
      configure(CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, CUBLASLT_REDUCTION_SCHEME_NONE);
    }
    return algorithm;
  }

  bool can_run(const cublasLtMatmulAlgo_t& algorithm) {
    cublasLtMatmulHeuristicResult_t needs{};
    return cublasLtMatmulAlgoCheck(question_.handle, &operation_, &a_, &b_, &c_, &d_, &algorithm,
                                   &needs) == CUBLAS_STATUS_SUCCESS &&
           needs.workspaceSize <= question_.workspace_bytes;
  }

  Question question_;
  Addresses data_;
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatrixLayoutOpaque_t a_ = question_.a.layout();
  cublasLtMatrixLayoutOpaque_t b_ = question_.b.layout();
  cublasLtMatrixLayoutOpaque_t c_ = question_.c.layout();
  cublasLtMatrixLayoutOpaque_t d_ = question_.d.layout();
};

}  // namespace

void require_suits_cublas(const char* name, const ConstMatrix& matrix) {
  if (!has_little_padding(matrix)) {
    fail(StatusCode::kUnsupported, name, " has more than ", kMaxCublasPadding,
         " bytes between its rows, the limit on the unfused path");
  }
  if (!suits_cublas(matrix)) {
    fail(StatusCode::kUnsupported, name, " has rows that start ", pitch(matrix),
         " bytes apart; the unfused path needs fewer than ", kCublasPitchLimit);
  }
}

void multiply(const ConstMatrix& x, const ConstMatrix& weight,
              const std::optional<ConstVector>& bias, const Matrix& product, Workspace workspace,
              const Site& site, const std::optional<ConstMatrix>& addend) {
  Stream stream = site.stream;
  if (x.columns == 0) {
    if (!addend) {
      detail::check(
          cudaMemset2DAsync(product.data, pitch(product), 0,
                            product.columns * size_of(product.dtype), product.rows, stream),
          "clearing the product");
    }
    return;
  }
  require_suits_cublas("x", as_stored(x));
  require_suits_cublas("weight", as_stored(weight));
  // Gives a new thread its current context, without which cuBLASLt fails to launch some kernels.
  cudaStreamCaptureStatus unused{};
  detail::check(cudaStreamIsCapturing(stream, &unused), "using the stream");
  const DeviceFacts device = site.device();
  const ConstMatrix c = addend.value_or(product);
  const Question question{.a = Operand::of(as_stored(weight)),
                          .b = Operand::of(as_stored(x)),
                          .c = Operand::of(c),
                          .d = Operand::of(product),
                          .on_a = is_row_major(weight) ? CUBLAS_OP_T : CUBLAS_OP_N,
                          .on_b = is_row_major(x) ? CUBLAS_OP_N : CUBLAS_OP_T,
                          .bias_alignment = bias ? alignment_of(bias->data) : 0,
                          .workspace_bytes = workspace.bytes,
                          .sm_count = device.is_share ? device.sm_count : 0,
                          .handle = current_handle()};
  const Addresses data{.a = weight.data,
                       .b = x.data,
                       .c = c.data,
                       .d = product.data,
                       .bias = bias ? bias->data : nullptr,
                       .workspace = workspace.data};
  Gemm(question, data).run(addend ? 1 : 0, stream);
}

}  // namespace freenorm::detail
