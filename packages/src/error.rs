use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is wrong, and trying again will not help.
    #[error("`{spec}` is not a usable package: {reason}")]
    BadSpec { spec: String, reason: String },
    /// The request is wrong, and trying again will not help.
    #[error("conda-forge has no set of packages for this request: {0}")]
    Unsatisfiable(String),
    #[error("packages cannot be installed on this system")]
    UnsupportedSystem(#[source] Cause),
    /// May pass.
    #[error("could not read the package index of conda-forge")]
    Index(#[source] Cause),
    /// May pass.
    #[error("could not install the packages")]
    Install(#[source] Cause),
    #[error("could not use {}", path.display())]
    File { path: PathBuf, source: io::Error },
}

impl Error {
    pub(crate) fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::File { path: path.to_owned(), source }
    }
}
