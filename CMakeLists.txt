cmake_minimum_required(VERSION 3.25)
project(hostadam LANGUAGES CXX)

option(HOSTADAM_KERNEL_ONLY "Build the kernel alone, which needs neither oneTBB nor cuda.h" OFF)
option(HOSTADAM_DEVELOP "Also build the tests and benchmark helpers" OFF)
option(HOSTADAM_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
  message(FATAL_ERROR "hostadam runs on Linux, on x86-64 and aarch64; "
                      "this is ${CMAKE_SYSTEM_NAME} on ${CMAKE_SYSTEM_PROCESSOR}")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(third_party/dependencies.cmake)

add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${HOSTADAM_WERROR}>:-Werror>)
add_subdirectory(csrc)

if(HOSTADAM_DEVELOP)
  enable_testing()
  add_subdirectory(tests)
  if(NOT HOSTADAM_KERNEL_ONLY)
    add_subdirectory(bench)
  endif()
endif()
