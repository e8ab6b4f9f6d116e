PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python scripts/install.py
# Arguments for the command behind a target: make serve ARGS="--port 9000"
ARGS ?=

.PHONY: serve test lint conformance benchmark profile faults health models protocols tabular embeddings pipelines drift jobs reference descriptors s3-server sqs-server prometheus browser kubernetes debian clean

serve: .venv/.core
	$(BIN)/cortex serve examples/iris --log-format text $(ARGS)

# Where Python may not write bytecode, each of the tests' servers would compile the package anew.
# The tests also wait, so three at a time fill two cores.
test: .venv/.with-test s3-server sqs-server browser
	$(BIN)/python -m compileall -q cortex
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

lint: .venv/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: .venv/.with-test .venv/.with-package .venv/.serving-api s3-server sqs-server prometheus kubernetes debian .tools/statsd .tools/azurite .tools/schemas
	$(BIN)/pytest -s conformance $(ARGS)

benchmark: .venv/.with-benchmark .venv/.with-fast
	$(BIN)/python -m benchmarks $(ARGS)

profile: .venv/.with-benchmark .venv/.with-fast
	$(BIN)/python -m benchmarks.profile $(ARGS)

faults: .venv/.with-fast
	$(BIN)/python -m benchmarks.faults $(ARGS)

health: .venv/.with-fast
	$(BIN)/python -m benchmarks.health $(ARGS)

models: .venv/.with-benchmark .venv/.with-fast s3-server
	$(BIN)/python -m benchmarks.models $(ARGS)

protocols: .venv/.with-benchmark .venv/.with-fast
	$(BIN)/python -m benchmarks.protocols $(ARGS)

tabular: .venv/.with-benchmark+fast+sklearn+xgboost
	$(BIN)/python -m benchmarks.tabular $(ARGS)

embeddings: .venv/.with-benchmark+fast
	$(BIN)/python -m benchmarks.embeddings $(ARGS)

pipelines: .venv/.with-benchmark+fast
	$(BIN)/python -m benchmarks.pipelines $(ARGS)

drift: .venv/.with-benchmark+fast
	$(BIN)/python -m benchmarks.drift $(ARGS)

jobs: .venv/.with-benchmark+sklearn+xgboost+parquet s3-server sqs-server
	$(BIN)/python -m benchmarks.jobs $(ARGS)

# docs/reference.md and docs/cortex.schema.json, from the code.
reference: .venv/.core
	$(BIN)/python scripts/reference.py

descriptors: .venv/.with-descriptors
	cd cortex/lib/protos && "$(CURDIR)/$(BIN)/python" -m grpc_tools.protoc -I. --descriptor_set_out=descriptors.binpb *.proto
	cd cortex/compat/seldon && "$(CURDIR)/$(BIN)/python" -m grpc_tools.protoc -I. -I../../lib/protos --descriptor_set_out=descriptors.binpb *.proto

clean:
	rm -rf .venv .tools build dist *.egg-info

.venv/.made: pyproject.toml
	$(PYTHON) -m venv .venv
	@touch $@

.venv/.core: .venv/.made
	$(INSTALL) --editable .
	@touch $@

# One extra, or several in one install: .venv/.with-lint+test
comma := ,
.venv/.with-%: .venv/.made
	$(INSTALL) --editable '.[$(subst +,$(comma),$*)]'
	@touch $@ .venv/.core $(addprefix .venv/.with-,$(subst +, ,$*))

# Its own requirement would put the 2 GB build of TensorFlow over the one for CPUs.
.venv/.serving-api: .venv/.with-conformance .venv/.with-descriptors
	$(INSTALL) --no-deps 'tensorflow-serving-api==2.21.*'
	@touch $@

# MinIO, from PATH or conda-forge. Failing both, moto, and the tests of credentials are skipped.
s3-server:
	@if command -v minio >/dev/null || [ -x .tools/minio/bin/minio ] || [ -x .tools/moto/bin/moto_server ]; then exit 0; fi; \
	conda=$$(command -v micromamba || command -v mamba || command -v conda); \
	if [ -n "$$conda" ]; then \
		echo "installing MinIO in .tools"; \
		"$$conda" create --quiet --yes --prefix "$(CURDIR)/.tools/minio" --override-channels -c conda-forge minio-server && exit 0; \
	fi; \
	echo "installing moto in .tools"; \
	$(PYTHON) -m venv .tools/moto && .tools/moto/bin/pip install --quiet 'moto[server]'

# MiniStack, in an environment of its own, as it pins botocore.
sqs-server: .tools/ministack/bin/ministack

.tools/ministack/bin/ministack:
	$(PYTHON) -m venv .tools/ministack && .tools/ministack/bin/pip install --quiet ministack

# Chromium, from PATH or as Playwright installs it. Failing both, the console's tests are skipped.
browser: .venv/.with-test
	@command -v chromium >/dev/null || $(BIN)/playwright install chromium || true

# From PATH, or unpacked from Debian's packages. Failing both, its runs are skipped.
prometheus:
	@if command -v promtool >/dev/null || [ -x .tools/prometheus/usr/bin/promtool ] || ! command -v apt-get >/dev/null; then exit 0; fi; \
	mkdir -p .tools/prometheus && cd .tools/prometheus && apt-get download --quiet=2 prometheus && dpkg -x prometheus_*.deb .; \
	[ -x usr/bin/promtool ] || { apt-get download --quiet=2 promtool && dpkg -x promtool_*.deb .; }

# From conda-forge. Without conda, their runs are skipped.
kubernetes:
	@conda=$$(command -v micromamba || command -v mamba || command -v conda); \
	if [ -x .tools/kubernetes/bin/kubectl ] || [ -z "$$conda" ]; then exit 0; fi; \
	"$$conda" create --quiet --yes --prefix "$(CURDIR)/.tools/kubernetes" --override-channels -c conda-forge \
		kubernetes-server kubernetes-client etcd docker-compose

# The base of the images under test. It takes root, buildah, bubblewrap and debootstrap; without
# them, those runs are skipped.
debian:
	@if [ -d .tools/debian ] || [ "$$(id -u)" != 0 ] || ! command -v debootstrap >/dev/null; then exit 0; fi; \
	rm -rf .tools/debian.part && mkdir -p .tools && \
	debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm .tools/debian.part >/dev/null && \
	mv .tools/debian.part .tools/debian

# Those of KEDA's and the Gateway API's resources. Later versions hold no plain schema.
.tools/schemas:
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $@ @kubernetes-models/keda@0.3.2 @kubernetes-models/gateway-api@0.5.1

.tools/statsd:
	npm install --silent --no-audit --no-fund --ignore-scripts --omit=optional --prefix $@ statsd@0.9

.tools/azurite:
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix $@ azurite@3
