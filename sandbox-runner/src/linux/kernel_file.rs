//! Reads the small files in `/proc` and in cgroups that are kept open and read again and again.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// Returns the first `MAX_BYTES` of what the file says now. The kernel writes its text afresh for
/// each read from the start.
pub(crate) fn read_again<const MAX_BYTES: usize>(file: &File) -> Option<String> {
    let mut bytes = [0; MAX_BYTES];
    let length = file.read_at(&mut bytes, 0).ok()?;
    String::from_utf8(bytes[..length].to_vec()).ok()
}
