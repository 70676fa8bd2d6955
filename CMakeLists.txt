# sdrt's own native code: the bridge and the CPU kernels.
# build_ggml.py builds ggml first and then runs this project.
cmake_minimum_required(VERSION 3.18)

if(SKBUILD)
  # Under pip, hand the whole build to that script and put what it makes in the wheel.
  project(sdrt NONE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(SDRT_BACKEND "auto" CACHE STRING "as for build_ggml.py --backend")
  set(SDRT_CPU_VARIANTS "all" CACHE STRING "all, native or a comma-separated list")
  set(SDRT_BUILD_FLAGS "" CACHE STRING "more flags for build_ggml.py")
  separate_arguments(flags UNIX_COMMAND "${SDRT_BUILD_FLAGS}")
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${CMAKE_SOURCE_DIR}/build_ggml.py
            --backend ${SDRT_BACKEND} --cpu-variants ${SDRT_CPU_VARIANTS} ${flags}
            --build-dir ${CMAKE_BINARY_DIR}/work --output ${CMAKE_BINARY_DIR}/_native
    RESULT_VARIABLE status)
  if(status)
    message(FATAL_ERROR "build_ggml.py failed; the cause is printed above.")
  endif()
  install(DIRECTORY ${CMAKE_BINARY_DIR}/_native DESTINATION sdrt USE_SOURCE_PERMISSIONS)
  # What `sdrt add-backend` builds with.
  install(FILES build_ggml.py CMakeLists.txt DESTINATION sdrt/_build)
  install(DIRECTORY builder DESTINATION sdrt/_build FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)
  install(DIRECTORY sdrt/ggml/bridge DESTINATION sdrt/_build/sdrt/ggml)
  install(FILES vendor/CMakeLists.txt vendor/libraries.cmake vendor/ggml.toml vendor/left_out.cpp vendor/left_out.h
          DESTINATION sdrt/_build/vendor)
  return()
endif()

project(sdrt CXX)
if(NOT SDRT_GGML_SOURCE)
  message(FATAL_ERROR "Run `python build_ggml.py` or `pip install .` instead of cmake.")
endif()

set(CMAKE_CXX_STANDARD 17)
include(vendor/libraries.cmake)
set(ggml ${SDRT_GGML_LIBRARIES}/${CMAKE_SHARED_LIBRARY_PREFIX}ggml)
set(bridge ${CMAKE_SOURCE_DIR}/sdrt/ggml/bridge)
include_directories(${bridge} ${SDRT_GENERATED})
include_directories(SYSTEM ${SDRT_GGML_SOURCE}/include ${SDRT_GGML_SOURCE}/src)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-deprecated-declarations;-Wno-psabi>")

# The bridge, which every installation has.
file(GLOB bridge_sources CONFIGURE_DEPENDS ${bridge}/*.cpp)
add_library(sdrt-bridge SHARED ${bridge_sources})
target_compile_options(sdrt-bridge PRIVATE -O1)
target_link_libraries(sdrt-bridge PRIVATE ${ggml}-base${CMAKE_SHARED_LIBRARY_SUFFIX} ${ggml}${CMAKE_SHARED_LIBRARY_SUFFIX})

# One library of kernels for each of ggml's CPU variants, loaded beside the variant that ggml scores highest.
set(flags_haswell -mavx2 -mfma -mf16c)
set(flags_skylakex ${flags_haswell} -mavx512f -mavx512vl -mavx512dq -mavx512bw)
set(flags_icelake ${flags_skylakex} -mavx512vbmi -mavx512vnni)
set(flags_armv8.2_2 -march=armv8.2-a+dotprod)
set(flags_armv8.6_1 -march=armv8.2-a+dotprod+i8mm)
set(flags_apple_m1 ${flags_armv8.2_2})
set(flags_apple_m2_m3 ${flags_armv8.6_1})
file(GLOB kernel_sources CONFIGURE_DEPENDS sdrt/kernels/cpu/*.cpp)
foreach(variant IN LISTS SDRT_CPU_VARIANTS)
  add_library(sdrt-cpu-${variant} MODULE ${kernel_sources})
  target_compile_options(sdrt-cpu-${variant} PRIVATE ${flags_${variant}} -ffp-contract=fast -fvisibility=hidden)
endforeach()

# The kernels for BF16, which are built with the newest variant and chosen at run time. They need GCC 11 or Clang 12.
# Apple's processors go without, since BF16 has not been shown to be quicker than F32 there.
include(CheckCXXCompilerFlag)
set(flags_avx512 ${flags_icelake} -mavx512bf16)
set(flags_amx ${flags_avx512} -mamx-tile -mamx-bf16 -mamx-int8)
set(flags_neon ${flags_armv8.6_1}+bf16)
set(units_icelake avx512 amx)
set(units_armv8.6_1 neon)
file(GLOB tile_sources CONFIGURE_DEPENDS sdrt/kernels/cpu/tiles/*.cpp sdrt/kernels/cpu/interpreter.cpp)
foreach(variant IN LISTS SDRT_CPU_VARIANTS)
  foreach(unit IN LISTS units_${variant})
    list(GET flags_${unit} -1 newest_flag)
    check_cxx_compiler_flag(${newest_flag} has_${unit})
    if(has_${unit})
      add_library(sdrt-tiles-${unit} MODULE ${tile_sources})
      target_compile_options(sdrt-tiles-${unit} PRIVATE ${flags_${unit}} -DSDRT_TILES -ffp-contract=fast -fvisibility=hidden)
      add_dependencies(sdrt-cpu-${variant} sdrt-tiles-${unit})
    endif()
  endforeach()
endforeach()

if(SDRT_GPU)
  # The getter of a GPU backend's stream, compiled as that backend's own sources are.
  set(stream_source ${bridge}/stream.cu)
  if(SDRT_GPU STREQUAL "cuda")
    enable_language(CUDA)
  elseif(SDRT_GPU STREQUAL "rocm")
    enable_language(HIP)
  endif()
  add_library(sdrt-${SDRT_GPU} MODULE ${stream_source})
  target_link_libraries(sdrt-${SDRT_GPU} PRIVATE ${ggml}-base${CMAKE_SHARED_LIBRARY_SUFFIX})
  if(SDRT_GPU STREQUAL "cuda")
    set_target_properties(sdrt-cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Shared)
  elseif(SDRT_GPU STREQUAL "rocm")
    find_package(hip REQUIRED)
    find_package(hipblas REQUIRED)
    set_source_files_properties(${stream_source} PROPERTIES LANGUAGE HIP)
    set_target_properties(sdrt-rocm PROPERTIES HIP_STANDARD 17)
    target_compile_definitions(sdrt-rocm PRIVATE GGML_USE_HIP)
    target_link_libraries(sdrt-rocm PRIVATE hip::host roc::hipblas)
  else()
    find_package(MUSAToolkit REQUIRED)
    list(GET MUSA_ARCHITECTURES 0 architecture)
    set_source_files_properties(${stream_source} PROPERTIES LANGUAGE CXX
                                COMPILE_FLAGS "-x musa -mtgpu --cuda-gpu-arch=mp_${architecture}")
    target_compile_definitions(sdrt-musa PRIVATE GGML_USE_MUSA)
    target_link_libraries(sdrt-musa PRIVATE MUSA::musart MUSA::mublas)
  endif()
endif()
