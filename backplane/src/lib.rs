//! RabbitMQ, PostgreSQL and Redis as the coordinator and the worker use them.
