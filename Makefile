PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint demo bench docs

test: lint
	@scripts/install-packages rabbitmq-server redis-server beanstalkd php-cli php-amqplib \
		socat libfaketime openssl chromium nginx-light
	$(BIN)/pytest -n 3 $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/product
	@scripts/install-packages rabbitmq-server
	@$(BIN)/amqpmgr demo $(ARGS)

bench: .venv/dev
	@scripts/install-packages curl
	$(BIN)/python -m benchmarks.respawn
	$(BIN)/python -m benchmarks.thousand
	$(BIN)/python -m benchmarks.open_pages

docs: .venv/product
	$(BIN)/python scripts/config_reference.py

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
