# The ways in: `make run`, `make test [SUITE=name]`, `make bench` and `make install PREFIX=DIR`.

PREFIX ?= /usr/local
PROFILE ?= release
CARGO ?= cargo

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
BUILT := $(TARGET)/$(patsubst dev,debug,$(PROFILE))
# The install tree that tests, benchmarks and `make run` use.
STAGE := $(TARGET)/stage
ROOT = $(DESTDIR)$(PREFIX)

MAKEFLAGS += --no-print-directory
.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: connectx build install stage dist tour run test bench gpu-kit clean

# $(call program,FILE,PLACE) and $(call data,FILE,PLACE) put a file at that place in the tree.
# The rename keeps a job that starts meanwhile from loading half a library.
put = install -D -m $1 $2 "$(ROOT)/$3.new" && mv -f "$(ROOT)/$3.new" "$(ROOT)/$3"
program = $(call put,755,$1,$2)
data = $(call put,644,$1,$2)

# Parts. The part `x` is the package `halyard-x`, a rule `install-x`, and what it needs of the system.
# Nothing installed may name the prefix, so that the tree can move.

PARTS += cli
install-cli:
	$(call program,$(BUILT)/halyard,bin/halyard)

PARTS += capi
install-capi:
	$(call program,$(BUILT)/libhalyard_capi.so,lib/libhalyard.so.0)
	ln -sf libhalyard.so.0 "$(ROOT)/lib/libhalyard.so"
	$(call data,$(BUILT)/libhalyard_capi.a,lib/libhalyard.a)
	$(call data,mq/capi/include/halyard.h,include/halyard.h)
	$(call data,mq/capi/halyard.pc,lib/pkgconfig/halyard.pc)

# The pml component is built once for each prefix in OPEN_MPI. Those of earlier installs stay.
OPEN_MPI ?= /usr
PARTS += ompi
needs-ompi: $(if $(filter /usr,$(OPEN_MPI)),setup-openmpi)
install-ompi:
	@for prefix in $(OPEN_MPI); do \
		id=$$(mq/ompi/build-component.sh $$prefix $(BUILT)/libhalyard_ompi.a $(BUILT)/openmpi) || exit; \
		file=openmpi/$$id/mca_pml_halyard.so; \
		[ -z "$$id" ] || { $(call program,$(BUILT)/$$file,lib/halyard/$$file); } || exit; \
	done

PARTS += ofi
install-ofi:
	$(call program,$(BUILT)/libhalyard_fi.so,lib/halyard/libfabric/libhalyard-fi.so)

# In a folder of its own, so that it replaces the system's library only when asked to. It stays
# loaded, since Rust leaves destructors with the threads that called it.
PARTS += psm2
install-psm2:
	$(CC) -shared -o $(BUILT)/libpsm2.so.2 -Wl,-soname,libpsm2.so.2,-z,nodelete,--gc-sections \
		-Wl,--version-script=mq/psm2/exports.map,--whole-archive,$(BUILT)/libhalyard_psm2.a \
		-Wl,--no-whole-archive -pthread -ldl -lm
	$(call program,$(BUILT)/libpsm2.so.2,lib/halyard/psm2/libpsm2.so.2)

PARTS += verbs
needs-verbs: setup-verbs
install-verbs:
	$(call program,$(BUILT)/libhalyard_backend_verbs.so,lib/halyard/backends/libhalyard_backend_verbs.so)

PARTS += shmem
install-shmem: $(addprefix install-shmem-header-,shmem.h pshmem.h shmem.fh)
	$(call program,$(BUILT)/libhalyard_shmem.so,lib/libhalyard_shmem.so)
	$(call program,mq/shmem/halyard-oshcc,bin/halyard-oshcc)
	ln -sf halyard-oshcc "$(ROOT)/bin/halyard-oshc++"
	ln -sf halyard-oshcc "$(ROOT)/bin/halyard-oshfort"
	$(call data,mq/shmem/include/shmemx.h,include/shmemx.h)
	$(call data,mq/shmem/halyard-shmem.pc,lib/pkgconfig/halyard-shmem.pc)
	ln -sf ../shmemx.h "$(ROOT)/include/mpp/"
install-shmem-header-%:
	$(BUILT)/halyard-shmem-header $* >$(BUILT)/$*
	$(call data,$(BUILT)/$*,include/$*)
	mkdir -p "$(ROOT)/include/mpp" && ln -sf ../$* "$(ROOT)/include/mpp/"

PARTS += mlx5
needs-mlx5: setup-verbs
install-mlx5:
	$(call program,$(BUILT)/libhalyard_backend_mlx5.so,lib/halyard/backends/libhalyard_backend_mlx5.so)

PARTS += device
install-device:
	$(call program,$(BUILT)/libhalyard_device.so,lib/libhalyard_device.so.0)
	ln -sf libhalyard_device.so.0 "$(ROOT)/lib/libhalyard_device.so"
	$(call data,mq/capi/include/halyard.h,include/halyard.h)
	$(call data,gpu/device/halyard-device.pc,lib/pkgconfig/halyard-device.pc)
	@for file in $$(cd gpu/device && find include -type f); do \
		$(call data,gpu/device/$$file,$$file) || exit; \
	done

# It needs nvcc, so it is built only if asked for, as by `make install MOE=yes`.
PARTS += $(if $(MOE),moe)
needs-moe: $(if $(NVCC),,setup-nvcc)
install-moe:
	$(call program,$(BUILT)/libhalyard_moe.so,lib/libhalyard_moe.so.0)
	ln -sf libhalyard_moe.so.0 "$(ROOT)/lib/libhalyard_moe.so"
	$(call data,gpu/moe/halyard-moe.pc,lib/pkgconfig/halyard-moe.pc)
	$(call data,gpu/moe/include/halyard/moe.h,include/halyard/moe.h)

build: setup-toolchain $(addprefix needs-,$(PARTS))
	$(CARGO) build --profile $(PROFILE) $(addprefix -p halyard-,$(PARTS))

install: build $(addprefix install-,$(PARTS))

stage:
	@$(MAKE) install PREFIX="$(STAGE)" DESTDIR=

dist:
	rm -rf "$(TARGET)/dist"
	@$(MAKE) install PREFIX="$(TARGET)/dist/tree" DESTDIR=
	@tools/dist.sh "$(TARGET)/dist/tree" "$(TARGET)/dist"

# The Python package, from a tree of its own. With `capi`, Cargo compiles the engine as for `stage`.
MOE_TREE := $(TARGET)/moe
.PHONY: moe-tree wheel
moe-tree:
	@$(MAKE) install PARTS="capi device moe mlx5 verbs" PREFIX="$(MOE_TREE)" DESTDIR=
wheel: setup-wheel moe-tree
	gpu/moe/python/build-wheel.sh "$(MOE_TREE)" "$(TARGET)/wheel"

# Suites. The suite `x` is a rule `suite-x`. `$(call clients,x)` runs tests/x/main.rs, one test at a
# time, since each starts ranks of its own. Those that mostly compile take a number of threads.

clients = $(CARGO) test -p halyard-tests --test $1 -- --test-threads=$(or $2,1)

SUITES += unit
suite-unit: setup-toolchain setup-libfabric $(addprefix needs-,$(PARTS) moe)
	$(CARGO) test --workspace --exclude halyard-tests --no-fail-fast
	$(CARGO) test -p halyard-tests --test unit

SUITES += lint
suite-lint: setup-toolchain setup-lint $(addprefix needs-,$(PARTS) moe)
	$(call clients,lint,2)

SUITES += mpi
suite-mpi: setup-languages setup-pkg-config
suite-mpi: setup-libfabric setup-openmpi setup-ompi5 setup-mpich setup-impi setup-mpi4py setup-hpcc stage
	$(call clients,mpi)

SUITES += net
suite-net: setup-namespaces setup-openmpi setup-mpich setup-slurm stage
	$(CARGO) build -p halyard-hal --examples
	$(call clients,net)
	$(MAKE) fuzz FUZZ="-runs=100000 -seed=1 -verbosity=0"

SUITES += faults
suite-faults: $(addprefix setup-,namespaces valgrind libfabric psm2 openmpi ompi5 mpich impi) connectx stage moe-tree
	$(call clients,faults)

# FUZZ holds libFuzzer's options. An input that fails is left in the build directory.
FUZZ ?= -max_total_time=600
.PHONY: fuzz
fuzz: setup-toolchain setup-fuzz
	RUSTC_WORKSPACE_WRAPPER="$(abspath tests/fuzz/instrument.sh)" $(CARGO) run -p halyard-tests \
		--example fuzz --features libfuzzer-sys -- -len_control=0 -max_len=1024 -artifact_prefix="$(TARGET)/" $(FUZZ)

SUITES += cuda
suite-cuda: $(addprefix setup-,nvcc openmpi ompi5 libfabric) stage
	$(call clients,cuda)

SUITES += psm2
suite-psm2: $(addprefix setup-,psm2 namespaces openmpi impi mpi4py nvcc) stage
	$(call clients,psm2)

SUITES += verbs
suite-verbs: setup-guest setup-nvcc tour
	tests/cuda/build.sh "$(TARGET)/cuda" "$(STAGE)"
	"$(STAGE)/bin/halyard-oshcc" -O1 tests/shmem/transfers.c -o "$(TARGET)/shmem-transfers"
	$(CC) -shared -fPIC -Wall -Wextra -Werror tests/verbs/dma_buf.c -o "$(TARGET)/dma_buf.so"
	$(CC) -shared -fPIC -Wall -Wextra -Werror tests/verbs/pinned_queues.c -o "$(TARGET)/pinned_queues.so"
	$(call clients,verbs --config 'target."cfg(unix)".runner="$(CURDIR)/tests/verbs/in-guest.sh"')

SUITES += shmem
suite-shmem: $(addprefix setup-,openmpi ompi5 mpich impi slurm languages shmem4py) stage
	$(call clients,shmem)

SUITES += device
suite-device: setup-nvcc setup-openmpi stage
	$(call clients,device)

SUITES += install
suite-install: $(addprefix setup-,aarch64 libfabric namespaces nvcc openmpi pkg-config) stage moe-tree
	$(call clients,install,2)

# The model of a ConnectX: a directory for LD_LIBRARY_PATH, which tests/mlx5/model/model.h describes.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/halyard
connectx: setup-connectx $(TARGET)/connectx/libmlx5.so.1
$(TARGET)/connectx/libmlx5.so.1: $(wildcard tests/mlx5/model/*)
	mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -pthread -shared -fPIC $(filter %.c,$^) \
		-isystem $(CACHE)/nvshmem/include -isystem $(CACHE)/linux-mlx5 \
		-Wl,-z,nodelete,-soname,libibverbs.so.1 -o $(@D)/libibverbs.so.1
	$(CC) -shared -Wl,--no-as-needed,-soname,$(@F) $(@D)/libibverbs.so.1 -o $@

SUITES += mlx5
suite-mlx5: setup-nvcc setup-openmpi connectx stage
	$(call clients,mlx5)

SUITES += moe
suite-moe: setup-nvcc setup-torch connectx wheel
	$(call clients,moe)

test:
	$(if $(filter-out $(SUITES),$(SUITE)),$(error no suite "$(SUITE)"; the suites are: $(SUITES)))
ifdef SUITE
	@MAKE="$(MAKE)" tools/run-suites.sh $(SUITE)
else
	-echo $(AHEAD) | xargs -n 1 -P 0 $(MAKE) --keep-going
	@$(MAKE) stage
	@MAKE="$(MAKE) --assume-old=stage" tools/run-suites.sh $(SUITES)
endif

# Before all the suites, these three download and compile side by side, which keeps every core busy
# while no test has a deadline running. A suite does again what failed here, and reports it.
AHEAD := ahead-setup ahead-release ahead-debug
.PHONY: $(AHEAD)
ahead-setup: $(addprefix setup-,nvcc ompi5 mpich impi mpi4py shmem4py lint wheel connectx torch aarch64 \
	guest languages libfabric hpcc namespaces psm2 slurm valgrind)
ahead-release: stage moe-tree
ahead-debug: setup-toolchain
	$(CARGO) test -p halyard-tests --no-run
	$(MAKE) needs-verbs needs-moe
	$(CARGO) test --workspace --exclude halyard-tests --no-run
	$(MAKE) fuzz FUZZ="-runs=0 -verbosity=0"

tour: setup-openmpi stage
	$(firstword $(shell command -v mpicc.openmpi) mpicc) -O2 tools/tour.c -o "$(TARGET)/tour"

run: tour
	OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 "$(STAGE)/bin/halyard" exec --report -- \
		$(firstword $(shell command -v mpirun.openmpi) mpirun) --oversubscribe -n 2 "$(TARGET)/tour"

# ARGS picks what to measure; ARGS=--help says how.
bench: setup-openmpi setup-ompi5 setup-mpich setup-impi setup-netpipe setup-psm2 stage
	$(CARGO) run --quiet -p halyard-compare -- --output "$(TARGET)/bench" $(ARGS)

# The GPU kit. Its part `x` is a rule `kit-x` that fills $(KIT)/x, with a script `run` that sources
# tools/kit/common.sh. Programs there find the install tree in $(KIT)/halyard.

KIT ?= $(TARGET)/gpu-kit

KITS += cuda
kit-cuda: setup-nvcc setup-ompi5
	tests/cuda/kit/build.sh "$(KIT)/cuda" "$(STAGE)" "$(BUILT)"

gpu-kit: stage
	rm -rf $(addprefix "$(KIT)"/,halyard $(KITS))
	install -D -t "$(KIT)" tools/kit/run tools/kit/common.sh
	cp -a "$(STAGE)" "$(KIT)/halyard"
	find "$(KIT)/halyard" -name '*.a' -delete
	find "$(KIT)/halyard" -type f \( -name '*.so*' -o -name halyard \) -exec strip {} +
	@for part in $(KITS); do mkdir "$(KIT)/$$part" && $(MAKE) kit-$$part || exit; done
	cd "$(KIT)" && tar -cJf halyard.tar.xz halyard && rm -r halyard
	@du -sh "$(KIT)"

KITS += device
kit-device: setup-nvcc setup-device-peer
	$(MAKE) -j2 -f tests/device/kit.mk STAGE="$(STAGE)" BUILD="$(TARGET)/device-kit" INTO="$(KIT)/device"

# It runs the device API's programs too.
KITS += mlx5
kit-mlx5: setup-nvcc connectx
	$(MAKE) -f tests/mlx5/kit.mk STAGE="$(STAGE)" BUILD="$(TARGET)/mlx5-kit" MODEL="$(TARGET)/connectx" INTO="$(KIT)/mlx5"

KITS += moe
kit-moe: setup-nvcc connectx wheel
	install -t "$(KIT)/moe" tests/moe/run tests/moe/*.py gpu/moe/examples/layer.py "$(TARGET)"/wheel/*.whl
	install -s -t "$(KIT)/halyard/lib" "$(MOE_TREE)/lib/libhalyard_moe.so.0"
	install -s -D -t "$(KIT)/moe/connectx" "$(TARGET)"/connectx/*.so.1
	$(CACHE)/nvcc/cuda/bin/nvcc -arch=sm_80 gpu/moe/examples/layer.cu -o "$(KIT)/moe/layer" \
		-I"$(MOE_TREE)/include" -L"$(MOE_TREE)/lib" -L$(CACHE)/nvcc/cuda/lib -lhalyard_moe

clean:
	$(CARGO) clean

setup-%:
	@tools/setup/$*.sh

needs-%: ;
