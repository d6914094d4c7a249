# What every operation is built from. A folder includes only from the folders listed before it.
add_subdirectory(runtime)
add_subdirectory(validate)
add_subdirectory(planner)
add_subdirectory(cost)
add_subdirectory(gemm)

# The operations.
add_subdirectory(normalize)
add_subdirectory(product)
add_subdirectory(linear_norm)
add_subdirectory(heads)
add_subdirectory(norm_linear)
add_subdirectory(activation_backward)
add_subdirectory(attention)
