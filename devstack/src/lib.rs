//! Starts and supervises private RabbitMQ, PostgreSQL and Redis.
