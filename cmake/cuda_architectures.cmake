# What an nvcc of this version builds: machine code for each kind of card that it knows, and PTX for the newest of
# them, which the driver compiles for later ones. Empty if it is too old for Ampere and C++17.
function(cuda_architectures version result)
  if(version VERSION_GREATER_EQUAL 12.8)
    set(${result} 80-real 90-real 100-real 120 PARENT_SCOPE)
  elseif(version VERSION_GREATER_EQUAL 11.8)
    set(${result} 80-real 90 PARENT_SCOPE)
  elseif(version VERSION_GREATER_EQUAL 11.0)
    set(${result} 80 PARENT_SCOPE)
  else()
    set(${result} "" PARENT_SCOPE)
  endif()
endfunction()
