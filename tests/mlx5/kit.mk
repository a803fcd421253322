# The mlx5 route's part of the GPU kit. It takes STAGE, BUILD, MODEL and INTO from `make gpu-kit`.

ARCH ?= sm_90
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/halyard
CUDA := $(CACHE)/nvcc/cuda
PROGRAMS := $(addprefix $(BUILD)/,queues bench bench_gpu_only)

fill: $(PROGRAMS)
	install -s -t "$(INTO)" $^
	install -s -D -t "$(INTO)/connectx" $(MODEL)/*.so.1
	install -t "$(INTO)" tests/mlx5/run

# NVIDIA's header is built both as its wheel has it, and for queues that can only be in the GPU.
$(BUILD)/bench $(BUILD)/bench_gpu_only: FLAGS = -isystem $(CACHE)/nvshmem/include $(OPTION)
$(BUILD)/bench_gpu_only: OPTION = -DNVSHMEM_IBGDA_SUPPORT_GPUMEM_ONLY
$(BUILD)/bench $(BUILD)/bench_gpu_only: tests/mlx5/bench.cu tests/mlx5/nvidia.cuh
$(BUILD)/queues: tests/mlx5/queues.cu

$(PROGRAMS): tests/mlx5/model.cuh tests/device/harness.cuh $(shell find gpu/device/include -type f)
	@mkdir -p $(BUILD)
	$(CUDA)/bin/nvcc -arch=$(ARCH) -Werror all-warnings -Xcompiler -Wall,-Wextra,-Werror $(FLAGS) \
		$(filter %.cu,$^) -o $@ -I$(STAGE)/include -L$(CUDA)/lib -L$(STAGE)/lib -lhalyard_device
