//! The fixed paths inside a sandbox that has a root of its own.

use crate::command::ToolPaths;

pub(super) const TOOL_DIR: &str = "/tool";
pub(super) const HOST_DIR: &str = "/run/tool/host";
pub(super) const HOME_DIR: &str = "/tmp";
pub(super) const SCRATCH_DIR: &str = "/run/tool/scratch";
pub(super) const OUT_DIR: &str = "/run/tool/out";
pub(super) const CONTEXT_FILE: &str = "/run/tool/context.json";
pub(super) const RUNSC: &str = "/run/tool/gvisor/runsc";

pub(super) fn tool_paths() -> ToolPaths {
    ToolPaths {
        moved_host: Some(HOST_DIR),
        home: HOME_DIR.into(),
        scratch: SCRATCH_DIR.into(),
        out: OUT_DIR.into(),
        context: CONTEXT_FILE.into(),
    }
}
