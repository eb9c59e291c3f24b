//! Starts and supervises private RabbitMQ, PostgreSQL and Redis, with nothing installed beforehand.
//!
//! The process that calls [`Services::start`] is the *owner*. Each program runs under a *launcher*,
//! a small process that holds a pipe from the owner and kills the program's whole tree when that
//! pipe closes. So nothing outlives the owner, however it ends. Everything but [`FaultProxy`]
//! blocks, and neither needs nor minds an async runtime.

#![forbid(unsafe_code)]

mod cluster;
mod error;
mod extra_redis;
mod fault_proxy;
mod files;
mod launcher;
mod logs;
mod port;
mod postgres_copy;
mod service;
mod service_kind;
mod services;
mod stack_dir;
mod supervised_process;
mod supervisor;
mod wait;

pub use cluster::Cluster;
pub use error::{Error, Result};
pub use extra_redis::ExtraRedis;
pub use fault_proxy::FaultProxy;
pub use launcher::run_if_asked;
pub use port::Port;
pub use postgres_copy::PostgresCopy;
pub use service_kind::Service;
pub use services::{Config, Services, Urls};
pub use supervised_process::SupervisedProcess;
pub use toolbus_packages::{Cache, Progress};
