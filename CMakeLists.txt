# sdrt's own native code: the bridge and the CPU kernels. build_ggml.py builds ggml first and then runs this project.
cmake_minimum_required(VERSION 3.18)

if(SKBUILD)
  # Under pip, hand the whole build to that script and put what it makes in the wheel.
  project(sdrt NONE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(SDRT_BACKEND "auto" CACHE STRING "auto, cpu or cuda")
  set(SDRT_CPU_VARIANTS "all" CACHE STRING "all, native or a comma-separated list")
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${CMAKE_SOURCE_DIR}/build_ggml.py
            --backend ${SDRT_BACKEND} --cpu-variants ${SDRT_CPU_VARIANTS}
            --build-dir ${CMAKE_BINARY_DIR}/work --output ${CMAKE_BINARY_DIR}/_native
    RESULT_VARIABLE status)
  if(status)
    message(FATAL_ERROR "build_ggml.py failed; the cause is printed above.")
  endif()
  install(DIRECTORY ${CMAKE_BINARY_DIR}/_native models DESTINATION sdrt USE_SOURCE_PERMISSIONS)
  return()
endif()

project(sdrt CXX)
if(NOT SDRT_GGML_SOURCE)
  message(FATAL_ERROR "Run `python build_ggml.py` or `pip install .` instead of cmake.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
set(bridge ${CMAKE_SOURCE_DIR}/sdrt/ggml/bridge)
include_directories(${bridge} ${SDRT_GENERATED})
include_directories(SYSTEM ${SDRT_GGML_SOURCE}/include ${SDRT_GGML_SOURCE}/src)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-deprecated-declarations>")

file(GLOB bridge_sources CONFIGURE_DEPENDS ${bridge}/*.cpp)
add_library(sdrt-bridge SHARED ${bridge_sources})
target_compile_options(sdrt-bridge PRIVATE -O1)
target_link_libraries(sdrt-bridge PRIVATE ${SDRT_GGML_LIBRARIES}/libggml-base.so ${SDRT_GGML_LIBRARIES}/libggml.so)

# One library of kernels for each of ggml's CPU variants, loaded beside the variant that ggml scores highest.
set(flags_haswell -mavx2 -mfma -mf16c)
set(flags_skylakex ${flags_haswell} -mavx512f -mavx512vl -mavx512dq -mavx512bw)
set(flags_icelake ${flags_skylakex} -mavx512vbmi -mavx512vnni)
file(GLOB kernel_sources CONFIGURE_DEPENDS sdrt/kernels/cpu/*.cpp)
foreach(variant IN LISTS SDRT_CPU_VARIANTS)
  add_library(sdrt-cpu-${variant} MODULE ${kernel_sources})
  target_compile_options(sdrt-cpu-${variant} PRIVATE ${flags_${variant}} -ffp-contract=fast -fvisibility=hidden)
endforeach()

if(SDRT_CUDA)
  enable_language(CUDA)
  add_library(sdrt-cuda MODULE ${bridge}/stream.cu)
  set_target_properties(sdrt-cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Shared
                                             INSTALL_RPATH "$ORIGIN;${SDRT_RUN_PATH}")
  target_link_libraries(sdrt-cuda PRIVATE ${SDRT_GGML_LIBRARIES}/libggml-base.so)
endif()
