//! The fixed bounds on what a caller or a tool may send.

pub const MIB: usize = 1 << 20;
pub const REQUEST_BYTES: usize = 8 * MIB;
pub const RESULT_BYTES: usize = 4 * MIB;
/// The limit on one upload, one result, or all the files that one run leaves in `$TOOLBUS_OUT`.
pub const ARTIFACT_BYTES: usize = 50 * MIB;
/// The limit on all the artifacts in one call's parameters together.
pub const INPUT_BYTES: usize = 256 * MIB;
pub const FILES_BYTES: usize = 32 * MIB;
/// The limit on a manifest including its files, which grow when they are escaped or encoded.
pub const MANIFEST_BYTES: usize = 96 * MIB;
/// The limit on a manifest excluding its files. Every coordinator keeps this part in memory.
pub const DEFINITION_BYTES: usize = MIB;
pub const ID_BYTES: usize = 512;
pub const TOKEN_BYTES: usize = 16 * 1024;
pub const INTENT_BYTES: usize = 4096;
pub const JSON_DEPTH: usize = 100;
/// The most JSON values in one request. A parsed value takes over a hundred bytes, however short its text.
pub const JSON_VALUES: usize = 1_000_000;
pub const RUN_SECONDS: f64 = 86_400.0;
/// How many times a repeatable call is rerun after losing its worker.
pub const LOST_WORKERS: u32 = 5;
/// How many fallback tools one call may go through.
pub const FALLBACKS: u32 = 3;
