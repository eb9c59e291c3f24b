//! Finds and hides what must not be shown: secrets, personal data and sensitive parameters.

pub mod masking;
pub mod sensitive;
