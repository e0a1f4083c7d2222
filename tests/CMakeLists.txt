add_library(test_reference STATIC cpp/reference.cpp)
target_link_libraries(test_reference PUBLIC hostadam_kernel GTest::gtest_main)

add_executable(kernel_tests cpp/kernel_test.cpp)
target_link_libraries(kernel_tests PRIVATE test_reference)
add_test(NAME kernel COMMAND kernel_tests)

add_executable(kernel_runner cpp/kernel_runner.cpp)
target_link_libraries(kernel_runner PRIVATE hostadam_kernel)

if(HOSTADAM_KERNEL_ONLY)
  return()
endif()

add_library(driver_double SHARED
  driver_double/api_execution.cpp driver_double/api_memory.cpp driver_double/exchange.cpp
  driver_double/machine.cpp driver_double/stream.cpp)
set_target_properties(driver_double PROPERTIES CXX_VISIBILITY_PRESET default)
target_link_libraries(driver_double PRIVATE cuda_headers dlpack_headers Threads::Threads)

add_executable(host_tests cpp/chunk_plan_test.cpp cpp/engine_test.cpp cpp/pool_test.cpp)
if(NOT HOSTADAM_SANITIZE STREQUAL "thread")
  target_sources(host_tests PRIVATE cpp/thread_team_test.cpp)
endif()
add_executable(allocation_tests cpp/allocation_test.cpp)
target_link_options(allocation_tests PRIVATE LINKER:--wrap=mmap,--wrap=munmap,--wrap=madvise)
add_executable(cuda_tests cpp/background_test.cpp cpp/driver_contract_test.cpp cpp/pipeline_test.cpp)
foreach(target host_tests cuda_tests allocation_tests)
  target_link_libraries(${target} PRIVATE hostadam_internals test_reference)
endforeach()
add_test(NAME host COMMAND host_tests)
# Run by hand, without this variable, cuda_tests takes the real driver.
add_test(NAME cuda_on_the_double COMMAND cuda_tests)
add_test(NAME allocations COMMAND allocation_tests)
set_tests_properties(cuda_on_the_double allocations PROPERTIES
  ENVIRONMENT "HOSTADAM_CUDA_DRIVER=$<TARGET_FILE:driver_double>")

if(HOSTADAM_LIBTORCH)
  add_executable(libtorch_tests cpp/libtorch_test.cpp)
  target_compile_definitions(libtorch_tests PRIVATE
    FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/python/fixtures")
  target_compile_options(libtorch_tests PRIVATE -O0)
  target_link_libraries(libtorch_tests PRIVATE
    hostadam_libtorch driver_double cuda_headers GTest::gtest_main)
  add_test(NAME libtorch COMMAND libtorch_tests)
  set_tests_properties(libtorch PROPERTIES
    ENVIRONMENT "HOSTADAM_CUDA_DRIVER=$<TARGET_FILE:driver_double>")
endif()
