if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(isa_sources kernel/isa_avx512.cpp kernel/isa_avx2.cpp kernel/isa_sse2.cpp)
  set_source_files_properties(kernel/isa_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512cd;-mavx512dq;-mavx512bw")
  set_source_files_properties(kernel/isa_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
else()
  set(isa_sources kernel/isa_neon.cpp)
endif()

add_library(hostadam_kernel STATIC
  kernel/coefficients.cpp kernel/dispatch.cpp kernel/kernel.cpp ${isa_sources})
target_include_directories(hostadam_kernel PUBLIC "${PROJECT_SOURCE_DIR}/include" PRIVATE .)
target_link_libraries(hostadam_kernel PRIVATE xsimd)
# Contraction would make the bits depend on the instruction set. The other flag is for GCC 12, which
# warns about the deliberately undefined operand inside its own AVX-512 intrinsics.
target_compile_options(hostadam_kernel PRIVATE
  -ffp-contract=off $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)

if(HOSTADAM_KERNEL_ONLY)
  return()
endif()

add_library(hostadam STATIC
  cuda/driver.cpp cuda/link.cpp cuda/resources.cpp cuda/staging_ring.cpp
  engine/engine.cpp engine/job.cpp engine/job_queue.cpp engine/pipeline.cpp engine/work_list.cpp
  host/thread_team.cpp
  memory/pool.cpp memory/slab.cpp)
target_include_directories(hostadam PRIVATE .)
target_link_libraries(hostadam
  PUBLIC hostadam_kernel
  PRIVATE TBB::tbb cuda_headers Threads::Threads ${CMAKE_DL_LIBS})

if(SKBUILD)
  pybind11_add_module(_core NO_EXTRAS python/background.cpp python/batch.cpp python/module.cpp python/tensor_view.cpp)
  target_include_directories(_core PRIVATE .)
  target_link_libraries(_core PRIVATE hostadam dlpack_headers)
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _core LIBRARY DESTINATION hostadam)

  # oneTBB travels in the wheel, unmodified, with the notices that its binaries came with.
  get_target_property(tbb_library TBB::tbb LOCATION_RELEASE)
  file(REAL_PATH "${tbb_library}" tbb_library)
  install(FILES "${tbb_library}" DESTINATION hostadam/lib RENAME libtbb.so.12)
  cmake_path(GET tbb_library PARENT_PATH tbb_libdir)
  file(GLOB tbb_notices
    "${tbb_libdir}/python*/site-packages/tbb-*.dist-info/LICENSE.txt"
    "${tbb_libdir}/../share/doc/tbb/licensing/*"
    "${tbb_libdir}/../../share/doc/libtbb12/copyright")
  install(FILES ${tbb_notices} DESTINATION hostadam/lib/tbb-licence)
endif()
