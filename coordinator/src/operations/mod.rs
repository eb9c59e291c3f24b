//! The routes for circuit breakers and the dead queue.

pub(crate) mod breakers;
pub(crate) mod dead_letters;
