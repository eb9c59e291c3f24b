//! Starts and supervises private RabbitMQ, PostgreSQL and Redis, with nothing installed beforehand.
//!
//! The process that calls [`Services::start`] is the *owner*. Each program runs under a *launcher*,
//! a small process that holds a pipe from the owner and kills the program's whole tree when that
//! pipe closes. So nothing outlives the owner, however it ends. Everything but [`Wire`] blocks, and
//! neither needs nor minds an async runtime.

#![forbid(unsafe_code)]

mod cluster;
mod error;
mod extra_redis;
mod home;
mod launcher;
mod logs;
mod port;
mod postgres_copy;
mod service;
mod services;
mod supervised;
mod supervisor;
mod wait;
mod wire;

pub use cluster::Cluster;
pub use error::{Error, Result};
pub use extra_redis::ExtraRedis;
pub use launcher::run_if_asked;
pub use port::Port;
pub use postgres_copy::PostgresCopy;
pub use service::Service;
pub use services::{Config, Services, Urls};
pub use supervised::SupervisedProcess;
pub use toolbus_packages::{Cache, Progress};
pub use wire::FaultProxy;
