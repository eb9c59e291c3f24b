//! Why the services could not be started or controlled.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{} is in use, most likely by a `toolbus dev` that is running; \
         stop that one, or name another folder with --dir",
        dir.display()
    )]
    InUse { dir: PathBuf },
    #[error("could not get the services' packages")]
    Packages(#[from] toolbus_packages::Error),
    #[error("{program} {problem}; {} ends with:\n{tail}", log.display())]
    Failed {
        program: String,
        problem: String,
        log: PathBuf,
        tail: String,
    },
    #[error("the services have been stopped")]
    Stopped,
    #[error("could not {action}")]
    Io { action: String, source: io::Error },
}

/// Adds to an I/O error what was being attempted.
pub(crate) trait IoContext<T>: Sized {
    fn context(self, action: &str) -> Result<T>;

    fn path_context(self, verb: &str, path: &Path) -> Result<T> {
        self.context(&format!("{verb} {}", path.display()))
    }
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, action: &str) -> Result<T> {
        self.map_err(|source| Error::Io {
            action: action.to_owned(),
            source: source.into(),
        })
    }
}
