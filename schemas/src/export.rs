//! The JSON Schemas of every message and of the manifest, as kept in `schemas/json/`.

use schemars::{Schema, schema_for};

use crate::api::{ErrorBody, Execution};
use crate::request::Cancel;
use crate::{Event, Manifest, Request, Response};

/// Returns each schema with the stem of its file name.
pub fn all() -> [(&'static str, Schema); 7] {
    [
        ("request", schema_for!(Request)),
        ("cancel", schema_for!(Cancel)),
        ("response", schema_for!(Response)),
        ("event", schema_for!(Event)),
        ("manifest", schema_for!(Manifest)),
        ("execution", schema_for!(Execution)),
        ("error", schema_for!(ErrorBody)),
    ]
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    #[test]
    fn the_files_match_the_types() {
        for (name, schema) in super::all() {
            let path =
                Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("json/{name}.schema.json"));
            let generated = format!("{:#}\n", schema.as_value());
            if std::env::var_os("UPDATE_SCHEMAS").is_some() {
                std::fs::write(&path, &generated).unwrap();
            }
            let kept = std::fs::read_to_string(&path).unwrap_or_default();
            assert!(
                kept == generated,
                "{name} has drifted: run `UPDATE_SCHEMAS=1 cargo test the_files_match`"
            );
        }
    }
}
