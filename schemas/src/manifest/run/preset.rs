//! The `run` of a preset: another tool, with some of its parameters fixed.

use serde_json::{Map, Value};

use crate::Name;

#[derive(Clone, Debug, PartialEq)]
pub struct Preset {
    pub tool_id: Name,
    pub tool_version: Option<String>,
    /// Once the preset is registered, a placeholder stands for each sensitive value.
    pub parameters: Map<String, Value>,
    /// The sensitive values, encrypted.
    pub sealed: Option<String>,
}
