PYTHON ?= python3
BIN := .venv/bin
# More workers than cores, as the tests mostly wait for real processes.
PYTEST := $(BIN)/pytest -n 6 --dist worksteal

.PHONY: test test-rabbitmq4 test-cluster chaos soak lint demo bench docs bytecode

test: lint bytecode
	@scripts/install-packages rabbitmq-server redis-server beanstalkd php-cli php-amqplib \
		socat libfaketime openssl chromium nginx-light
	$(PYTEST) $(ARGS)

test-rabbitmq4: bytecode | .rabbitmq4
	@scripts/install-packages redis-server beanstalkd php-cli php-amqplib openssl
	TEST_RABBITMQ_PROGRAMS=$(CURDIR)/.rabbitmq4/bin $(PYTEST) -m rabbitmq4 $(ARGS)

test-cluster: .venv/dev
	@scripts/install-packages rabbitmq-server redis-server
	$(BIN)/pytest -m cluster $(ARGS)

chaos soak: bytecode
	@scripts/install-packages rabbitmq-server redis-server beanstalkd php-cli php-amqplib
	$(BIN)/pytest -m $@ -s $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/product
	@scripts/install-packages rabbitmq-server
	@$(BIN)/amqpmgr demo $(ARGS)

bench: bytecode
	@scripts/install-packages curl rabbitmq-server redis-server
	$(BIN)/python -m benchmarks.respawn
	$(BIN)/python -m benchmarks.thousand
	$(BIN)/python -m benchmarks.tenfold
	$(BIN)/python -m benchmarks.open_pages
	$(BIN)/python -m benchmarks.consuming
	$(BIN)/python -m benchmarks.publishing
	$(BIN)/python -m benchmarks.delays
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.watching
	$(BIN)/python -m benchmarks.tasks
	$(BIN)/python -m benchmarks.many_jobs
	$(BIN)/python -m benchmarks.fleet

docs: .venv/product
	$(BIN)/python scripts/references.py
	$(BIN)/python scripts/chart.py

# Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile it all anew.
bytecode: .venv/dev
	@$(BIN)/python -m compileall -q amqpmgr

.rabbitmq4:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge 'rabbitmq-server>=4'

.venv/product: pyproject.toml | $(BIN)/pip
	@echo "Installing amqpmgr and its libraries into .venv"
	@$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	@echo "Installing amqpmgr and the development tools into .venv"
	@$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/product

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "amqpmgr needs Python 3.11 or newer; name one with: make PYTHON=..."; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install-packages python3-venv
	@$(PYTHON) -m venv .venv
