# Defines hostadam::torch, LibTorch's CPU part, from the folder in `hostadam_torch_root`. Torch's own
# package would demand a CUDA toolkit whenever LibTorch was built with one.

if(NOT TARGET hostadam::torch)
  add_library(hostadam::torch INTERFACE IMPORTED)
  target_include_directories(hostadam::torch INTERFACE
    "${hostadam_torch_root}/include" "${hostadam_torch_root}/include/torch/csrc/api/include")
  target_link_libraries(hostadam::torch INTERFACE
    "${hostadam_torch_root}/lib/libtorch_cpu.so" "${hostadam_torch_root}/lib/libc10.so")
endif()
