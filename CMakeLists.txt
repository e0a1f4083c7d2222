cmake_minimum_required(VERSION 4.4)
project(hostadam VERSION 0.3.0 LANGUAGES CXX)

option(HOSTADAM_KERNEL_ONLY "Build the kernel alone, which needs neither oneTBB nor cuda.h" OFF)
option(HOSTADAM_DEVELOP "Also build the tests" OFF)
option(HOSTADAM_BENCH "Also build hostadam-bench, which needs Google Benchmark" OFF)
set(HOSTADAM_SANITIZE "" CACHE STRING "What to give -fsanitize, for scripts/sanitize")
set(HOSTADAM_LIBTORCH "" CACHE PATH "Builds hostadam::libtorch on the LibTorch in this folder")
option(HOSTADAM_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
  message(FATAL_ERROR "hostadam runs on Linux, on x86-64 and aarch64; "
                      "this is ${CMAKE_SYSTEM_NAME} on ${CMAKE_SYSTEM_PROCESSOR}")
endif()
# The kernel alone also builds with the older cross compiler that its tests on aarch64 use.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16
   AND NOT HOSTADAM_KERNEL_ONLY)
  message(FATAL_ERROR "hostadam needs GCC 16 or later, but ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_VERSION}; name a newer one in the CXX variable")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(HOSTADAM_SANITIZE)
  add_compile_options(-fsanitize=${HOSTADAM_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${HOSTADAM_SANITIZE})
endif()

include(third_party/dependencies.cmake)

add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${HOSTADAM_WERROR}>:-Werror>)
add_subdirectory(csrc)

if(HOSTADAM_DEVELOP)
  enable_testing()
  add_subdirectory(tests)
endif()
if(HOSTADAM_BENCH)
  add_subdirectory(bench)
endif()
if(NOT HOSTADAM_KERNEL_ONLY AND NOT HOSTADAM_SANITIZE)
  include(cmake/install.cmake)
endif()
if(SKBUILD)
  install(FILES python/hostadam_run.pth DESTINATION . COMPONENT python)
endif()
