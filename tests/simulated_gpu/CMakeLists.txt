set(CMAKE_CXX_VISIBILITY_PRESET default)

# It has the real driver's name, so a process that has loaded it finds it as libcuda.so.1.
add_library(simulated_driver SHARED
  calendar.cpp control.cpp driver_execution.cpp driver_memory.cpp driver_virtual_memory.cpp
  host_clocks.cpp machine.cpp memory.cpp race_detector.cpp stream.cpp timing.cpp)
set_target_properties(simulated_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_link_libraries(simulated_driver PRIVATE cuda_headers Threads::Threads)

if(NOT EXISTS "${HOSTADAM_LIBTORCH}/lib/libc10_cuda.so")
  return()
endif()

# The runtime API must match the CUDA release that torch was built for. torch's own dependencies
# have its headers, and only Triton's copy has the crt folder that they include.
add_library(torch_cuda_headers INTERFACE)
cmake_path(GET HOSTADAM_LIBTORCH PARENT_PATH packages)
target_include_directories(torch_cuda_headers SYSTEM INTERFACE
  "${packages}/nvidia/cu13/include" "${packages}/triton/backends/nvidia/include")

add_library(simulated_runtime SHARED
  torch/runtime_devices.cpp torch/runtime_execution.cpp torch/runtime_memory.cpp)
target_link_libraries(simulated_runtime PUBLIC simulated_driver torch_cuda_headers)

add_library(simulated_kernels SHARED
  torch/kernels.cpp torch/launch.cpp torch/roofline.cpp torch/timed_launch.cpp)
target_compile_options(simulated_kernels PRIVATE -O1)
target_link_libraries(simulated_kernels PUBLIC
  simulated_runtime hostadam::torch "${HOSTADAM_LIBTORCH}/lib/libc10_cuda.so")
