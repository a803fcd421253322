# The device API's part of the GPU kit. It takes STAGE, BUILD and INTO from `make gpu-kit`.

# The GPUs to build for. Later ones compile the PTX as they load it.
ARCH ?= sm_90
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/halyard
CUDA := $(CACHE)/nvcc/cuda
NVSHMEM := $(CACHE)/device-peer/nvidia/nvshmem
PROGRAMS := $(addprefix $(BUILD)/,operations faults flat hardware bench nvshmem ping_pong halo all_to_all)

vpath %.cu tests/device gpu/device/examples

fill: $(PROGRAMS)
	install -s -t "$(INTO)" $^
	install -t "$(INTO)" tests/device/run tests/device/speed.py

LIBRARIES = -I$(STAGE)/include -L$(STAGE)/lib -lhalyard_device
$(BUILD)/nvshmem: LIBRARIES = -rdc=true -isystem $(NVSHMEM)/include -L$(NVSHMEM)/lib \
	-lnvshmem_device -l:libnvshmem_host.so.3 -Xlinker --allow-shlib-undefined

$(filter-out %/nvshmem,$(PROGRAMS)): $(shell find gpu/device/include -type f)
$(addprefix $(BUILD)/,operations faults flat hardware bench): tests/device/harness.cuh tests/device/ranks.h
$(addprefix $(BUILD)/,bench nvshmem): tests/device/bench.cuh tests/device/ranks.h
$(addprefix $(BUILD)/,ping_pong halo all_to_all): gpu/device/examples/common.cuh

$(BUILD)/%: %.cu
	@mkdir -p $(BUILD)
	$(CUDA)/bin/nvcc -arch=$(ARCH) -Werror all-warnings -Xcompiler -Wall,-Wextra,-Werror $< -o $@ \
		-L$(CUDA)/lib $(LIBRARIES)
