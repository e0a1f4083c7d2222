add_library(test_reference STATIC cpp/reference.cpp)
target_link_libraries(test_reference PUBLIC hostadam_kernel GTest::gtest_main)

add_executable(kernel_tests cpp/kernel_test.cpp cpp/kernel_rounding_test.cpp)
target_link_libraries(kernel_tests PRIVATE test_reference)
add_test(NAME kernel COMMAND kernel_tests)

add_executable(kernel_runner cpp/kernel_runner.cpp)
target_link_libraries(kernel_runner PRIVATE hostadam_kernel)

if(HOSTADAM_KERNEL_ONLY)
  return()
endif()

add_subdirectory(simulated_gpu)

add_executable(host_tests cpp/chunk_plan_test.cpp cpp/engine_test.cpp cpp/overlap_parts_test.cpp
  cpp/pool_test.cpp cpp/strided_test.cpp)
if(NOT HOSTADAM_SANITIZE STREQUAL "thread")
  target_sources(host_tests PRIVATE cpp/thread_team_test.cpp)
endif()
add_executable(allocation_tests cpp/allocation_test.cpp)
target_link_options(allocation_tests PRIVATE LINKER:--wrap=mmap,--wrap=munmap,--wrap=madvise)
add_executable(cuda_tests
  cpp/background_test.cpp cpp/driver_contract_test.cpp cpp/pipeline_test.cpp cpp/simulator_test.cpp)
foreach(target host_tests cuda_tests allocation_tests)
  target_link_libraries(${target} PRIVATE hostadam_internals test_reference)
endforeach()
add_test(NAME host COMMAND host_tests)
# Run by hand, without this variable, cuda_tests takes the real driver.
add_test(NAME cuda_simulated COMMAND cuda_tests)
add_test(NAME allocations COMMAND allocation_tests)
set_tests_properties(cuda_simulated allocations PROPERTIES
  ENVIRONMENT "HOSTADAM_CUDA_DRIVER=$<TARGET_FILE:simulated_driver>")

if(TARGET simulated_kernels)
  add_executable(libtorch_tests cpp/libtorch_test.cpp)
  target_compile_definitions(libtorch_tests PRIVATE
    FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/python/fixtures")
  target_compile_options(libtorch_tests PRIVATE -O0)
  # The simulated runtime comes first, so that torch's CUDA library finds its functions.
  target_link_options(libtorch_tests PRIVATE LINKER:--no-as-needed,--allow-shlib-undefined)
  target_link_libraries(libtorch_tests PRIVATE
    simulated_runtime simulated_kernels "${HOSTADAM_LIBTORCH}/lib/libtorch_cuda.so"
    hostadam_libtorch GTest::gtest_main)
  add_test(NAME libtorch COMMAND libtorch_tests)
endif()
