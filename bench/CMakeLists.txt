find_package(benchmark REQUIRED)

# Built for the machine at hand and never installed, so the ceiling may use all that this CPU has.
add_library(ceiling SHARED native/ceiling.cpp)
target_compile_options(ceiling PRIVATE -march=native)
target_link_libraries(ceiling PRIVATE hostadam_internals xsimd)

add_executable(hostadam-bench native/main.cpp native/workload.cpp)
target_link_libraries(hostadam-bench PRIVATE hostadam_internals ceiling benchmark::benchmark)
if(HOSTADAM_LIBTORCH)
  target_sources(hostadam-bench PRIVATE native/with_libtorch.cpp)
  target_compile_definitions(hostadam-bench PRIVATE HOSTADAM_WITH_LIBTORCH)
  target_link_libraries(hostadam-bench PRIVATE hostadam_libtorch)
endif()
