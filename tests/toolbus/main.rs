//! The built binary against real RabbitMQ, PostgreSQL and Redis, which these tests install and start themselves.

mod access;
mod artifacts;
mod authoring;
mod broker;
mod cache;
mod calls;
mod cancel;
mod commands;
mod dev;
mod duplicates;
mod fairness;
mod guards;
mod nesting;
mod network;
mod outages;
mod parameters;
mod processes;
mod python;
mod recovery;
mod registry;
mod retries;
mod support;
