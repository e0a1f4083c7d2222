if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(isa_sources kernel/isa_avx512.cpp kernel/isa_avx2.cpp kernel/isa_sse2.cpp)
  set_source_files_properties(kernel/isa_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512cd;-mavx512dq;-mavx512bw")
  set_source_files_properties(kernel/isa_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
else()
  set(isa_sources kernel/isa_neon.cpp)
endif()

add_library(hostadam_kernel STATIC
  kernel/coefficients.cpp kernel/dispatch.cpp kernel/kernel.cpp ${isa_sources})
target_include_directories(hostadam_kernel PUBLIC "${PROJECT_SOURCE_DIR}/include" PRIVATE .)
target_link_libraries(hostadam_kernel PRIVATE xsimd)
# Contraction would make the bits depend on the instruction set.
target_compile_options(hostadam_kernel PRIVATE -ffp-contract=off)

if(HOSTADAM_KERNEL_ONLY)
  return()
endif()

add_library(hostadam_core STATIC
  cuda/driver.cpp cuda/link.cpp cuda/resources.cpp cuda/staging_ring.cpp
  engine/engine.cpp engine/job.cpp engine/job_queue.cpp engine/pipeline.cpp engine/work_list.cpp
  host/background_thread.cpp host/thread_team.cpp
  memory/pool.cpp memory/slab.cpp)
target_include_directories(hostadam_core PRIVATE .)
target_link_libraries(hostadam_core
  PUBLIC hostadam_kernel
  PRIVATE TBB::tbb cuda_headers Threads::Threads ${CMAKE_DL_LIBS})

# For tests and benchmarks, which also reach past the public headers.
add_library(hostadam_internals INTERFACE)
target_include_directories(hostadam_internals INTERFACE .)
target_link_libraries(hostadam_internals INTERFACE hostadam_core TBB::tbb cuda_headers)

# What users link. It is shared, so that they need none of its dependencies' packages.
add_library(hostadam SHARED $<TARGET_OBJECTS:hostadam_core> $<TARGET_OBJECTS:hostadam_kernel>)
add_library(hostadam::hostadam ALIAS hostadam)
target_compile_features(hostadam PUBLIC cxx_std_23)
target_include_directories(hostadam PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(hostadam PRIVATE "$<BUILD_INTERFACE:TBB::tbb;Threads::Threads;${CMAKE_DL_LIBS}>")
# Its fork handlers cannot be taken back, so it is never unloaded.
target_link_options(hostadam PRIVATE LINKER:-z,nodelete)
set_target_properties(hostadam PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

if(HOSTADAM_LIBTORCH)
  add_library(hostadam_libtorch STATIC libtorch/optimizer.cpp libtorch/state.cpp)
  add_library(hostadam::libtorch ALIAS hostadam_libtorch)
  set_target_properties(hostadam_libtorch PROPERTIES EXPORT_NAME libtorch)
  target_include_directories(hostadam_libtorch PRIVATE .)
  target_link_libraries(hostadam_libtorch PUBLIC hostadam hostadam::torch)
endif()

if(SKBUILD)
  pybind11_add_module(_core NO_EXTRAS
    python/background.cpp python/batch.cpp python/module.cpp python/ready_step.cpp
    python/state_arrays.cpp python/tensor_view.cpp)
  target_include_directories(_core PRIVATE .)
  target_link_libraries(_core PRIVATE hostadam_core dlpack_headers)
  # Python may have loaded the system's libstdc++ already, which can be older than the compiler's.
  target_link_options(_core PRIVATE
    -static-libstdc++ LINKER:--exclude-libs,ALL $<$<CONFIG:Release>:LINKER:--strip-debug>)
endif()
