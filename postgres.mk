# The tests that need a real PostgreSQL server. The Makefile includes this file.

.PHONY: test-postgres
test-postgres: install-dev
	$(VENV)/bin/python -c "import psycopg" 2>/dev/null || $(VENV)/bin/python -m pip install "psycopg[binary]>=3.1,<4"
	sh tests/zoo/with_postgres.sh $(VENV) $(VENV)/bin/python -m pytest -m postgres tests/zoo/test_postgres.py
