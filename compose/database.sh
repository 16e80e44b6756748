# Sourced. The network is private to the database's clients, and PostgreSQL has no certificate.
OUTRIGGER_DATABASE_URL="postgres://postgres:$(</password/postgres)@postgres:5432/outrigger?sslmode=disable"
export OUTRIGGER_DATABASE_URL
