//! The fixed bounds on what a caller or a tool may send.

pub const MIB: usize = 1 << 20;
pub const MAX_REQUEST_BYTES: usize = 8 * MIB;
pub const MAX_RESULT_BYTES: usize = 4 * MIB;
/// The limit on one upload, one result, or all the files that one run leaves in `$TOOLBUS_OUT`.
pub const MAX_ARTIFACT_BYTES: usize = 50 * MIB;
/// The limit on all the artifacts in one call's parameters together.
pub const MAX_INPUT_BYTES: usize = 256 * MIB;
pub const MAX_TOOL_FILES_BYTES: usize = 32 * MIB;
/// The limit on a manifest including its files, which grow when they are escaped or encoded.
pub const MAX_MANIFEST_BYTES: usize = 96 * MIB;
/// The limit on a manifest excluding its files. Every coordinator keeps this part in memory.
pub const MAX_DEFINITION_BYTES: usize = MIB;
pub const MAX_BUNDLE_TOOLS: usize = 256;
pub const MAX_ID_BYTES: usize = 512;
pub const MAX_TOKEN_BYTES: usize = 16 * 1024;
pub const MAX_INTENT_BYTES: usize = 4096;
pub const MAX_JSON_DEPTH: usize = 100;
/// The most JSON values in one request. A parsed value takes over a hundred bytes, however short
/// its text.
pub const MAX_JSON_VALUES: usize = 1_000_000;
pub const MAX_RUN_SECONDS: f64 = 86_400.0;
/// How many times a repeatable call is rerun after losing its worker.
pub const MAX_LOST_WORKERS: u32 = 5;
/// How many fallback tools one call may go through.
pub const MAX_FALLBACKS: u32 = 3;
