# A project of its own, built against an installed hostadam.
cmake_minimum_required(VERSION 4.4)
project(hostadam_examples LANGUAGES CXX)

find_package(hostadam 0.2 REQUIRED OPTIONAL_COMPONENTS libtorch)

add_executable(plain_spans plain_spans.cpp)
target_link_libraries(plain_spans PRIVATE hostadam::hostadam)

if(hostadam_libtorch_FOUND)
  add_executable(train_libtorch train_libtorch.cpp)
  target_link_libraries(train_libtorch PRIVATE hostadam::libtorch)
endif()
