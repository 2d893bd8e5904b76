# Builds the emulator into $(BUILD). environment.py runs this, and gives PYTHON and BUILD.
CSRC = ../../csrc
CUDA_INCLUDE := $(shell nvcc --dryrun -c -x cu /dev/null 2>&1 | sed -n 's/.* INCLUDES="-I\([^"]*\)".*/\1/p')
HEADERS = $(wildcard checks/*.h driver/*.h executor/*.h)
SOURCES = $(wildcard executor/*.cpp) $(filter-out driver/jobs_only.cpp,$(wildcard driver/*.cpp))
WARNINGS = -Wall -Wextra -Wno-missing-field-initializers -Wno-psabi
# Only the products may be contracted: elsewhere each instruction rounds as PTX says.
FLOATS = -ffp-contract=off -fno-math-errno -fno-trapping-math
JOBS = $(BUILD)/jobs

all: $(BUILD)/libcuda.so.1 $(JOBS)/_native.so

$(BUILD)/libcuda.so.1: $(SOURCES:%.cpp=$(BUILD)/%.o)
	$(CXX) -shared -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic $^ -o $@

$(BUILD)/executor/tensor_cores.o: FLOATS += -ffp-contract=fast -O3

$(BUILD)/%.o: %.cpp $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) -std=c++20 -O2 -ftree-vectorize -fvect-cost-model=dynamic -march=native -fwrapv -fno-strict-aliasing -fPIC \
		-fno-semantic-interposition $(FLOATS) $(WARNINGS) -I. -isystem $(CUDA_INCLUDE) -c $< -o $@

# --keep leaves the PTX of each architecture beside the object.
$(JOBS)/device.o: $(CSRC)/device.cu $(wildcard $(CSRC)/*.h)
	@mkdir -p $(@D)
	nvcc -std=c++17 -O3 -lineinfo -Xcompiler -fPIC,-fvisibility=hidden --keep --keep-dir $(@D) \
		-gencode arch=compute_80,code=compute_80 -gencode arch=compute_90,code=compute_90 -c $< -o $@

$(JOBS)/_native.so: $(CSRC)/module.cpp $(CSRC)/host.cpp $(CSRC)/survey.cpp driver/jobs_only.cpp $(JOBS)/device.o
	$(CXX) -std=c++17 -shared -fPIC -fvisibility=hidden -DMLMFAST_WITH_CUDA -I$(CSRC) \
		$$($(PYTHON) -m pybind11 --includes) $^ -o $@
