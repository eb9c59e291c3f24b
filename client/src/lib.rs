//! Calls toolbus tools and follows their events, over RabbitMQ or HTTP.
