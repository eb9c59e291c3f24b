//! The status of a call, as callers see it.

use crate::words;

words! {
    /// Where a call stands. It ends in exactly one of the last five.
    Status {
        Pending = "pending",
        PendingApproval = "pending_approval",
        Running = "running",
        Success = "success",
        Timeout = "timeout",
        Cancelled = "cancelled",
        PermissionDenied = "permission_denied",
        Error = "error",
    }
}

impl Status {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::PendingApproval | Self::Running)
    }
}
