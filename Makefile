PYTHON ?= python3
# More than the cores, since many tests wait for a real job.
JOBS ?= 3
SEED ?= 1
COUNT ?= 200
MARKS ?= not long
UV := $(or $(shell command -v uv),$(CURDIR)/.tools/bin/uv)
RUN := "$(UV)" run --locked
# Generated code refuses a protobuf runtime older than its generator, so this is the protoc of
# protobuf 4.25, the oldest that pyproject.toml allows.
PROTOC := "$(UV)" run --quiet --no-project --isolated --python '>=3.11,<3.13' \
	--with grpcio-tools==1.62.3 --with 'setuptools<81' python -W ignore -m grpc_tools.protoc
PYTEST := pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder
PROTOS := $(wildcard schemas/stepwatch/wire/v1/*.proto)

.PHONY: demo test long quick faults fuzz torch rivals deploy-tools lint generate check-generated bench gpu spark uv

demo: uv
	$(RUN) stepwatch demo

test: uv
	$(RUN) --group test python -m compileall -q services
	UV="$(UV)" $(RUN) --group test $(PYTEST) -m "$(MARKS)" $(ARGS)

# The slowest tests, which would take CI past half an hour.
long:
	$(MAKE) test MARKS=long

# The tests that need no outside program, and start no server, command or job.
quick: uv
	$(RUN) --group test $(PYTEST) -m "not long and not outside and not processes" $(ARGS)

# Needs Java 17 or later. The short form is part of `make test`.
faults: uv
	$(RUN) --group test python -m tests.faults --seed $(SEED) --count $(COUNT)

# For the PyTorch and JAX tests. PyPI's PyTorch would bring several gigabytes of CUDA, and
# conda-forge's JAX an older PyTorch.
torch: uv
	test -x .tools/torch/bin/memray || micromamba create -qy -p "$(CURDIR)/.tools/torch" \
		-c conda-forge python=3.12 pytorch-cpu numpy protobuf psutil zstandard memray \
		lightning transformers accelerate
	"$(UV)" pip install --quiet --compile-bytecode --python .tools/torch/bin/python jax keras scipy

# For benchmarks/joining.py, which measures them beside the client.
rivals: torch
	test -d .tools/rivals || .tools/torch/bin/python -m venv --system-site-packages .tools/rivals
	.tools/rivals/bin/python -m pip install --quiet traceml-ai wandb

# For the tests of deploy/ and compose.yaml. SeaweedFS is the S3 server in the lake's tests.
deploy-tools:
	test -x .tools/deploy/bin/weed || micromamba create -qy -p "$(CURDIR)/.tools/deploy" \
		-c conda-forge docker-compose kustomize seaweedfs

fuzz: uv
	$(RUN) --group test python -m tests.fuzz.fuzz $(ARGS)

lint: uv
	$(RUN) --group lint ruff check
	$(RUN) --group lint ruff format --check
	$(RUN) --group lint mypy
	$(RUN) --group lint lint-imports --no-logo

generate: uv
	$(PROTOC) -I schemas --python_out=services --pyi_out=services $(PROTOS)
	$(RUN) python scripts/write_reference.py

check-generated: uv
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && \
	$(PROTOC) -I schemas --python_out="$$fresh" --pyi_out="$$fresh" $(PROTOS) && \
	diff -r -x __init__.py -x __pycache__ "$$fresh/stepwatch/wire/v1" services/stepwatch/wire/v1
	$(RUN) python scripts/write_reference.py --check

# All of them take hours. BENCH picks some. Each exits 1 on a miss, and the rest still run.
BENCH ?= ingest queries cookbook gateway fleet runaway flood history archive dashboard alert_pass listener \
	client large_trace large_table growth causes diagnosis_cost joining shards lake sizing
bench: uv rivals
	@status=0; for name in $(BENCH); do \
		echo "== $$name"; $(RUN) --group test --group bench python -m benchmarks.$$name $(ARGS) || status=1; \
	done; exit $$status

# PYTHON is the one that has your frameworks, and the client's three dependencies.
gpu:
	PYTHONPATH=services $(PYTHON) scripts/check_gpu.py

# Needs Java 17 or later, and Maven. EXPORT is the folder of an export of your own.
spark: uv
	$(RUN) --group test --group spark python -m tests.spark $(ARGS) $(EXPORT)

uv:
	@test -x "$(UV)" || $(PYTHON) scripts/install_uv.py .tools
