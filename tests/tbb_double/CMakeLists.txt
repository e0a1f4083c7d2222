foreach(header blocked_range global_control parallel_for parallel_invoke task_arena
               task_scheduler_observer)
  file(CONFIGURE OUTPUT oneapi/tbb/${header}.h CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/tbb.h\"\n")
endforeach()
add_library(TBB::tbb INTERFACE IMPORTED GLOBAL)
target_include_directories(TBB::tbb INTERFACE "${CMAKE_CURRENT_BINARY_DIR}")
