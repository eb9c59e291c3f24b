//! The files that are embedded in the binary.

use include_dir::{Dir, include_dir};
use toolbus_infra::postgres::Migration;

pub static EXAMPLES: Dir = include_dir!("$CARGO_MANIFEST_DIR/tools/examples");
pub static CONNECTORS: Dir = include_dir!("$CARGO_MANIFEST_DIR/tools/connectors");
static MIGRATIONS: Dir = include_dir!("$CARGO_MANIFEST_DIR/migrations");

/// Returns the database migrations in order. Each file is named `NUMBER_what_it_does.sql`.
pub fn migrations() -> Vec<Migration> {
    let read = |file: &'static include_dir::File| {
        let (number, name) = file
            .path()
            .to_str()?
            .strip_suffix(".sql")?
            .split_once('_')?;
        Some(Migration {
            version: number.parse().ok()?,
            name,
            sql: file.contents_utf8()?,
        })
    };
    let mut migrations: Vec<_> = MIGRATIONS.files().filter_map(read).collect();
    migrations.sort_by_key(|migration| migration.version);
    migrations
}
