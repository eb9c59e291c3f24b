//! The three services, and their names.

use std::fmt;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Service {
    RabbitMq,
    Postgres,
    Redis,
}

impl Service {
    pub const ALL: [Self; 3] = [Self::RabbitMq, Self::Postgres, Self::Redis];

    /// Returns the service's name as it appears in file names.
    pub(crate) fn id(self) -> &'static str {
        match self {
            Self::RabbitMq => "rabbitmq",
            Self::Postgres => "postgres",
            Self::Redis => "redis",
        }
    }
}

impl fmt::Display for Service {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::RabbitMq => "RabbitMQ",
            Self::Postgres => "PostgreSQL",
            Self::Redis => "Redis",
        })
    }
}
