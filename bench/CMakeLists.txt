# Built for the machine at hand and never shipped, so the ceiling may use all that this CPU has.
add_library(bandwidth_probe SHARED bandwidth_probe.cpp)
target_compile_options(bandwidth_probe PRIVATE -march=native)
target_link_libraries(bandwidth_probe PRIVATE xsimd TBB::tbb)
