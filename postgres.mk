# The tests that need a real PostgreSQL server. The Makefile includes this file.

.PHONY: test-postgres
test-postgres: install-dev
	sh tests/zoo/with_postgres.sh $(VENV) $(VENV)/bin/python -m pytest -m postgres tests/zoo/test_postgres.py
